// The routed GEMM: out[route] = x[route / top_k] @ weights[expert].T for every route of a Plan.
// With GEMMS = 2 it runs a layer's two GEMMs in one launch, with the activation between them.
// Rows of `out` that no route names are not written.
//
// This file is what the consumers do. pipeline/block.cuh has the other warps, and how they all meet.
#pragma once
#include "epilogue/split_sums.cuh"
#include "epilogue/store.cuh"
#include "pipeline/block.cuh"
#include "pipeline/scheduler.cuh"

// A consumer's state between items.
struct Consumer {
  const int warpgroup = uniform(threadIdx.x / 128);
  Ring ring;
  ItemQueue queue;
};

// An item, and what follows from it for a consumer.
template <class Decoder, int GEMMS>
struct ConsumerItem : WorkItem {
  const Gemm* own_gemm;
  const char* bias;
  int loop_stages;  // in one call of the main loop
  int own_slab;     // from a tile's first. The consumers of a split tile share its slabs.

  DEV ConsumerItem(const GemmArgs& args, const WorkItem& item, int warpgroup) : WorkItem(item) {
    own_gemm = &args.gemms[GEMMS == 1 ? 0 : gemm];
    const u32 bias_offset = own_gemm->bias_offset;
    bias = bias_offset ? own_gemm->row_scales<typename Decoder::Format>(expert) + bias_offset : nullptr;
    const bool streamed = is_last_gemm() && split_k == 1 && in_vectors() && width() <= STREAMED_WIDTH<Decoder>;
    loop_stages = streamed ? stages : tile_stages;
    own_slab = split_k == 1 ? warpgroup * 2 : 0;
  }

  DEV bool is_last_gemm() const { return GEMMS == 1 || gemm == 1; }
  DEV bool in_vectors() const { return split_k < 4 && own_gemm->n % 4 == 0; }  // a token's features leave in one store
};

// Whether a tile's main loop leaves no registers for its item and its rows, which are then looked up after it.
DEV constexpr bool fills_the_registers(int width) { return !WGMMA && width > 40; }

// Multiplies and stores an item's tiles.
template <class Decoder, int GEMMS, class Activation, bool GATED>
DEV void consume_item(const GemmArgs& args, const WorkItem& listed, Consumer& me, Accumulators& acc) {
  const int warpgroup = me.warpgroup;
  ConsumerItem<Decoder, GEMMS> item(args, listed, warpgroup);
  int stored_slabs = 0;  // of a layer's first GEMM

  me.queue.wait_for_epilogue_data();
  if constexpr (GEMMS == 2 && Input::CONVERTED) {
    if (is_conversion(item)) {
      convert_intermediate<Input>(args, item, me.queue.epilogue_data());
      return forget<0>(acc);
    }
  }

  for (int tile_slab = item.first_slab; tile_slab < item.end_slab; tile_slab += tile_slabs(item.split_k)) {
    Rows<Decoder> rows(me.queue.epilogue_data(), item);
    auto find_rows = [&](int split_k) { rows.move_to(*item.own_gemm, item.bias, tile_slab + item.own_slab, split_k); };
    if (!fills_the_registers(item.width())) find_rows(item.split_k);
    with_width(item.width(), [&]<int WIDTH>() {
      multiply<Decoder, WIDTH>(acc, me.ring, warpgroup, item.split_k, item.tile_stages, item.loop_stages, [&] {
        apply_token_scales<WIDTH>(acc, me.queue.epilogue_data(), WIDTH);
        store<identity, false, true, WIDTH>(acc, rows, args, *item.own_gemm, WIDTH);
        tile_slab += tile_slabs(1);
        find_rows(1);
      });
      if constexpr (fills_the_registers(WIDTH)) {
        item = {args, me.queue.front_again(), warpgroup};
        rows = {me.queue.epilogue_data(), item};
        find_rows(item.split_k);
      }
    });
    const Gemm& gemm = *item.own_gemm;
    const int width = item.width(), split_k = item.split_k;
    if (split_k > 1) add_split_tile(acc, me.ring, warpgroup, split_k, width);
    warp_arrive(me.ring.empty());
    if (tile_slab + item.own_slab >= item.end_slab || (split_k > 1 && warpgroup == 1)) continue;

    apply_token_scales<MAX_WIDTH>(acc, me.queue.epilogue_data(), width);
    // A layer's rows are a multiple of 8, so only its tiles that are split in four leave value by value.
    constexpr int SCALAR_WIDTH = GEMMS == 1 ? MAX_WIDTH : MAX_SPLIT_TOKENS / 4;
    if (item.is_last_gemm()) {
      if (item.in_vectors()) store<identity, false, true, MAX_WIDTH>(acc, rows, args, gemm, width);
      else store<identity, false, false, SCALAR_WIDTH>(acc, rows, args, gemm, width);
    } else {
      if (item.in_vectors()) store<Activation, GATED, true, MAX_WIDTH>(acc, rows, args, gemm, width);
      else store<Activation, GATED, false, SCALAR_WIDTH>(acc, rows, args, gemm, width);
      stored_slabs += split_k == 4 ? 1 : 2;
    }
    __syncwarp();
  }
  add_progress(args, item, stored_slabs);
}

template <int GEMMS, class Activation, bool GATED>
DEV void consume(const GemmArgs& args) {
  Accumulators acc;  // out here, so that `forget` can free its registers for a conversion
  for (Consumer me;; me.queue.pop()) {
    const WorkItem item = me.queue.front();
    if (!item.tokens) return;
    with_decoder(item.gemm, [&]<class Decoder>() __attribute__((always_inline)) {
      consume_item<Decoder, GEMMS, Activation, GATED>(args, item, me, acc);
    });
  }
}

template <int GEMMS, class Activation, bool GATED>
DEV void run_gemms(const GemmArgs& args) {
  start_next_kernel();
  // Left to itself, the compiler makes the longest lambdas functions, and ptxas then serialises their wgmmas.
  run_block(args, [&] { schedule<GEMMS>(args); },
            [&]() __attribute__((always_inline)) { consume<GEMMS, Activation, GATED>(args); });
}
