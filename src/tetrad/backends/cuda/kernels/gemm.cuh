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

// Multiplies and stores an item's tiles.
template <class Decoder, int GEMMS, class Activation, bool GATED>
DEV void consume_item(const GemmArgs& args, const WorkItem& item, Consumer& me, Accumulators& acc) {
  const int warpgroup = me.warpgroup, width = item.width(), split_k = item.split_k;
  const int which = GEMMS == 1 ? 0 : item.gemm;
  const Gemm& gemm = args.gemms[which];
  const char* bias =
      gemm.bias_offset ? gemm.row_scales<typename Decoder::Format>(item.expert) + gemm.bias_offset : nullptr;
  const bool vectors = split_k < 4 && gemm.n % 4 == 0;
  const bool streamed = which == GEMMS - 1 && split_k == 1 && vectors && width <= STREAMED_WIDTH<Decoder>;
  const int stages = streamed ? item.stages : item.tile_stages;  // in one call of the main loop
  int stored_slabs = 0;  // of a layer's first GEMM

  me.queue.wait_for_epilogue_data();
  if constexpr (GEMMS == 2 && Input::CONVERTED) {
    if (is_conversion(item)) {
      convert_intermediate<Input>(args, item, me.queue.epilogue_data());
      return forget<0>(acc);
    }
  }

  for (int tile_slab = item.first_slab; tile_slab < item.end_slab; tile_slab += tile_slabs(split_k)) {
    const int own = split_k == 1 ? warpgroup * 2 : 0;  // the consumers of a split tile share its slabs
    Rows<Decoder> rows(me.queue.epilogue_data(), item);
    rows.move_to(gemm, bias, tile_slab + own, split_k);
    with_width(width, [&]<int WIDTH>() {
      multiply<Decoder, WIDTH>(acc, me.ring, warpgroup, split_k, item.tile_stages, stages, [&] {
        apply_token_scales<WIDTH>(acc, me.queue.epilogue_data(), WIDTH);
        store<identity, false, true, WIDTH>(acc, rows, args, gemm, WIDTH);
        tile_slab += tile_slabs(1);
        rows.move_to(gemm, bias, tile_slab + own, 1);
      });
    });
    const int slab = tile_slab + own;
    if (split_k > 1) add_split_tile(acc, me.ring, warpgroup, split_k, width);
    warp_arrive(me.ring.empty());
    if (slab >= item.end_slab || (split_k > 1 && warpgroup == 1)) continue;

    apply_token_scales<MAX_WIDTH>(acc, me.queue.epilogue_data(), width);
    // A layer's rows are a multiple of 8, so only its tiles that are split in four leave value by value.
    constexpr int SCALAR_WIDTH = GEMMS == 1 ? MAX_WIDTH : MAX_SPLIT_TOKENS / 4;
    if (which == GEMMS - 1) {
      if (vectors) store<identity, false, true, MAX_WIDTH>(acc, rows, args, gemm, width);
      else store<identity, false, false, SCALAR_WIDTH>(acc, rows, args, gemm, width);
    } else {
      if (vectors) store<Activation, GATED, true, MAX_WIDTH>(acc, rows, args, gemm, width);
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
