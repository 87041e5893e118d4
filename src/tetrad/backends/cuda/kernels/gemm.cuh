// The GEMM kernel: out[route] = x[route / top_k] @ weights[expert].T for every route of a Plan, BF16 by INT4.
// With GEMMS = 2 it runs a layer's two GEMMs in one launch, with the activation between them.
// Rows of `out` that no route names are not written. One persistent block per SM; any number of them may be resident.
//
//   warps 0-7    two consumer warpgroups: decode, multiply, store        multiply.cuh, epilogue.cuh
//   warp  8      scheduler: claims and lists items, loads their weights  schedule.cuh, load.cuh
//   warp  9      relay: fences the gathered tokens for wgmma             load.cuh
//   warps 10-11  gatherers: copy token rows, 16 bytes at a time          load.cuh
//
// Shared memory (pipeline.cuh): a 226 KiB ring of stages, then 2 items, then the barriers.
//
//   barrier   one per   waited on by      arrivals
//   listed    item      all other warps   the scheduler
//   retired   item      scheduler         11 other warps
//   granted   stage     gatherers         the scheduler, once the stage's bytes are free
//   landed    stage     relay             64 gatherer threads
//   full      stage     consumers         the scheduler with the weights' bytes, and the relay
//   empty     stage     scheduler         8 consumer warps
#pragma once
#include "epilogue.cuh"
#include "schedule.cuh"

constexpr int GEMM_THREADS = CONSUMER_THREADS + 128, WARPS = GEMM_THREADS / 32;
constexpr int CONSUMER_REGISTERS = 224, PRODUCER_REGISTERS = 56;
static_assert(2 * CONSUMER_REGISTERS + PRODUCER_REGISTERS == 3 * 168, "the block is launched with 168 a thread");

template <int GEMMS, class Activation, bool GATED>
DEV void consume(const GemmArgs& args) {
  const int group = uniform(threadIdx.x / 128);
  Ring ring;
  for (ItemQueue queue;; queue.pop()) {
    const Item item = queue.front();
    if (!item.count) return;
    const int width = item.width(), split = item.split, which = GEMMS == 1 ? 0 : item.gemm;
    const Gemm& gemm = args.gemms[which];
    const float* trailer = gemm.trailer(item.expert);
    const bool vector = split < 4 && gemm.n % 4 == 0;
    const Routes routes(args, item);
    const bool streamed = which == GEMMS - 1 && split == 1 && vector && width <= STREAMED;
    const int stages = streamed ? item.stages : item.steps;
    int stored = 0;  // slabs of the first GEMM, which the second one's gatherers wait for

    for (int first = item.slab; first < item.end_slab; first += item.tile_slabs()) {
      const int own = split == 1 ? group * 2 : 0;  // the consumers of a split tile share its slabs
      Rows rows(gemm, trailer, first + own, split);
      Accumulators acc;
      with_width(width, [&]<int WIDTH>() {
        auto store_tile = [&] {
          store<identity, false, true, WIDTH>(acc, rows, routes, args, gemm, WIDTH);
          rows.move_to(gemm, trailer, (first += 4) + own, 1);
        };
        if constexpr (WIDTH > MMA_WIDTH) multiply_wgmma<WIDTH>(acc, ring, group, split, item.steps, stages, store_tile);
        else if (split < 4) multiply_mma<WIDTH, false>(acc, ring, group, split, item.steps, stages, store_tile);
        else multiply_mma<WIDTH, true>(acc, ring, group, 4, stages, stages, [] {});
      });
      const int slab = first + own;
      if (split > 1) reduce_split(acc, ring, group, split, width);
      warp_arrive(ring.empty());
      if (slab >= item.end_slab || (split > 1 && group == 1)) continue;

      // A layer's rows are whole groups, so only its quarter tiles leave value by value.
      constexpr int SCALAR_WIDTH = GEMMS == 1 ? MAX_WIDTH : MAX_SPLIT_TOKENS / 4;
      if (which == GEMMS - 1) {
        if (vector) store<identity, false, true, MAX_WIDTH>(acc, rows, routes, args, gemm, width);
        else store<identity, false, false, SCALAR_WIDTH>(acc, rows, routes, args, gemm, width);
      } else {
        if (vector) store<Activation, GATED, true, MAX_WIDTH>(acc, rows, routes, args, gemm, width);
        else store<Activation, GATED, false, SCALAR_WIDTH>(acc, rows, routes, args, gemm, width);
        stored += split == 4 ? 1 : 2;
      }
      __syncwarp();
    }
    if (stored && elect_lane()) add_release(&args.plan->chunks()[item.chunk].finished, stored);
  }
}

template <int GEMMS, class Activation, bool GATED>
DEV void run_gemms(const GemmArgs& args) {
  Shared& shared = shared_memory();
  const int warp = uniform(threadIdx.x / 32);
  if (lane_index() == 0) {  // one per warp, because the lanes of a warp would take turns
#pragma unroll 1
    for (int i = warp; i < STAGES; i += WARPS) {
      StageBarriers& stage = shared.stages[i];
      barrier_init(stage.granted, 1), barrier_init(stage.landed, GATHER_THREADS);
      barrier_init(stage.full, 2), barrier_init(stage.empty, CONSUMER_THREADS / 32);
    }
    if (warp < ITEM_SLOTS) barrier_init(shared.listed[warp], 1), barrier_init(shared.retired[warp], WARPS - 1);
  }
  fence_async_proxy();
  __syncthreads();
  start_next_kernel();

  // Only the scheduler waits for the routing kernel: every other warp waits for the scheduler.
  if (warp >= CONSUMER_THREADS / 32) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 8) schedule<GEMMS>(args);
    else if (warp == 9) relay_tokens();
    else gather_tokens(args);
  } else {
    if (warp == 1) prefetch_small_x(args);
    grow_registers<CONSUMER_REGISTERS>();
    consume<GEMMS, Activation, GATED>(args);
  }
}
