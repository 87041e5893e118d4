// The block that runs every GEMM. It is persistent, one per SM; any number of them may be resident.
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
#include "load.cuh"

constexpr int GEMM_THREADS = CONSUMER_THREADS + 128, WARPS = GEMM_THREADS / 32;
constexpr int CONSUMER_REGISTERS = 224, PRODUCER_REGISTERS = 56;
static_assert(2 * CONSUMER_REGISTERS + PRODUCER_REGISTERS == 3 * 168, "the block is launched with 168 a thread");

template <class Schedule, class Consume>
DEV void run_block(const GemmArgs& args, Schedule schedule, Consume consume) {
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

  // The scheduler waits for the previous kernel, and the other loaders wait for the scheduler.
  if (warp >= CONSUMER_THREADS / 32) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 8) schedule();
    else if (warp == 9) relay_tokens();
    else gather_tokens(args);
  } else {
    if (warp == 1) prefetch_small_x(args);
    grow_registers<CONSUMER_REGISTERS>();
    consume();
  }
}
