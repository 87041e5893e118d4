// The expert GEMM: out[route] = x[route / top_k] @ weights[expert].T for every route of a Plan.
// With GEMMS = 2 it runs a layer's two GEMMs in one launch, with the activation between them.
// Rows of `out` that no route names are not written.
#pragma once
#include "block.cuh"
#include "schedule.cuh"

// Half a warp per token.
DEV void quantize_intermediate(const GemmArgs& args, const Item& item, const Notes& notes) {
  const auto& [first, second] = args.gemms;
  const int warp = uniform(threadIdx.x / 32);
  int done = 0;
  for (int token = warp * 2; token < item.steps; token += CONSUMER_THREADS / 16) {
    if (!done) wait_for_progress(args, item, first.quarter_slabs());
    const int mine = token + threadIdx.x % 32 / 16;
    const u32 route = notes.routes[item.skipped + min(mine, item.steps - 1)];
    const char* row = row_address(first.out, route, first.out_stride);
    quantize_row<FP16, 16, 4>(row_address((char*)second.x, route, second.x_stride), mine < item.steps ? second.k : 0,
                              [&](int column) { return *(const uint4*)(row + column * 2); }, largest_of_lanes<16>);
    done += min(item.steps - token, 2);
    __syncwarp();
  }
  if (done && elect_lane()) add_release(&args.plan->chunks()[item.chunk].finished, done);
}

template <int GEMMS, class Activation, bool GATED>
DEV void consume(const GemmArgs& args) {
  const int group = uniform(threadIdx.x / 128);
  Ring ring;
  Accumulators acc;  // out here, so that `forget` can free its registers for quantizing
  for (ItemQueue queue;; queue.pop()) {
    const Item item = queue.front();
    if (!item.count) return;
    const int width = item.width(), split = item.split, which = GEMMS == 1 ? 0 : item.gemm;
    const Gemm& gemm = args.gemms[which];
    const char* bias = gemm.bias_offset ? gemm.factors(item.expert) + gemm.bias_offset : nullptr;
    const bool vector = split < 4 && gemm.n % 4 == 0;
    const bool streamed = which == GEMMS - 1 && split == 1 && vector && width <= STREAMED;
    const int stages = streamed ? item.stages : item.steps;
    int stored = 0;  // slabs of the first GEMM, which the second one's gatherers wait for
    queue.wait_for_notes();
    if (GEMMS == 2 && item.quantizes()) {
      quantize_intermediate(args, item, queue.notes());
      forget<0>(acc);
      continue;
    }

    for (int first = item.slab; first < item.end_slab; first += tile_slabs(split)) {
      const int own = split == 1 ? group * 2 : 0;  // the consumers of a split tile share its slabs
      Rows rows(queue.notes(), item);
      rows.move_to(gemm, bias, first + own, split);
      with_width(width, [&]<int WIDTH>() {
        multiply<WIDTH>(acc, ring, group, split, item.steps, stages, [&] {
          scale_tokens<WIDTH>(acc, queue.notes(), WIDTH);
          store<identity, false, true, WIDTH>(acc, rows, args, gemm, WIDTH);
          rows.move_to(gemm, bias, (first += 4) + own, 1);
        });
      });
      const int slab = first + own;
      if (split > 1) reduce_split(acc, ring, group, split, width);
      warp_arrive(ring.empty());
      if (slab >= item.end_slab || (split > 1 && group == 1)) continue;
      scale_tokens<MAX_WIDTH>(acc, queue.notes(), width);

      // A layer's rows are a multiple of 8, so only its quarter tiles leave value by value.
      constexpr int SCALAR_WIDTH = GEMMS == 1 ? MAX_WIDTH : MAX_SPLIT_TOKENS / 4;
      if (which == GEMMS - 1) {
        if (vector) store<identity, false, true, MAX_WIDTH>(acc, rows, args, gemm, width);
        else store<identity, false, false, SCALAR_WIDTH>(acc, rows, args, gemm, width);
      } else {
        if (vector) store<Activation, GATED, true, MAX_WIDTH>(acc, rows, args, gemm, width);
        else store<Activation, GATED, false, SCALAR_WIDTH>(acc, rows, args, gemm, width);
        stored += split == 4 ? 1 : 2;
      }
      __syncwarp();
    }
    if (stored && elect_lane()) add_release(&args.plan->chunks()[item.chunk].finished, stored);
  }
}

template <int GEMMS, class Activation, bool GATED>
DEV void run_gemms(const GemmArgs& args) {
  start_next_kernel();
  // Left to itself, the compiler makes the longest consumers a function, and ptxas then serialises their wgmmas.
  run_block(args, [&] { schedule<GEMMS>(args); },
            [&]() __attribute__((always_inline)) { consume<GEMMS, Activation, GATED>(args); });
}
