// The block that runs every GEMM. It is persistent, one per SM; any number of them may be resident.
// Its items come from a plan (gemm.cuh), or with DENSE from its arguments (dense.cuh).
//
//   warps 0-7    two consumer warpgroups: decode, multiply, store        multiply.cuh, epilogue.cuh
//   warp  8      scheduler: claims and lists items, loads their weights  schedule.cuh, load.cuh
//   warp  9      relay: fences the gathered tokens for wgmma             load.cuh
//   warps 10-11  gatherers: copy token rows, and write the item's notes  load.cuh
//
// Shared memory (pipeline.cuh): a ring of stages, then in the last few KiB 2 items with their notes, and the barriers.
//
//   barrier   one per   waited on by      arrivals
//   listed    item      all other warps   the scheduler
//   noted     item      consumers         2 gatherer warps, one with the factors' bytes; with FP8, its lanes too
//   retired   item      scheduler         11 other warps
//   granted   stage     gatherers         the scheduler, once the stage's bytes are free
//   landed    stage     relay             64 gatherer threads
//   full      stage     consumers         the scheduler with the weights' bytes, and the relay
//   empty     stage     scheduler         8 consumer warps
//
// Without WGMMA there is no relay, and the gatherer threads arrive at `full` themselves.
// Without BULK, each lane of a warp that copies arrives, in place of the warp with its bytes.
#pragma once
#include "epilogue.cuh"
#include "load.cuh"

constexpr int GEMM_THREADS = CONSUMER_THREADS + 128, WARPS = GEMM_THREADS / 32;
constexpr int CONSUMER_REGISTERS = MAX_WIDTH > ROOMY_WIDTH ? 232 : 224;
constexpr int PRODUCER_REGISTERS = 3 * 168 - 2 * CONSUMER_REGISTERS;  // the block is launched with 168 a thread

template <class Schedule, class Consume>
DEV void run_block(const GemmArgs& args, Schedule schedule, Consume consume) {
  Shared& shared = shared_memory();
  const int warp = uniform(threadIdx.x / 32);
  if (lane_index() == 0) {  // one per warp, because the lanes of a warp would take turns
#pragma unroll 1
    for (int i = warp; i < STAGES; i += WARPS) {
      StageBarriers& stage = shared.stages[i];
      barrier_init(stage.granted, 1), barrier_init(stage.landed, GATHER_THREADS);
      barrier_init(stage.full, COPY_ARRIVALS + (WGMMA ? 1 : GATHER_THREADS));
      barrier_init(stage.empty, CONSUMER_THREADS / 32);
    }
    if (const int i = WARPS - 1 - warp; i < ITEM_SLOTS) {
      barrier_init(shared.listed[i], 1), barrier_init(shared.noted[i], 1 + COPY_ARRIVALS + FP8 * 32);
      barrier_init(shared.retired[i], WARPS - (WGMMA ? 1 : 2));
    }
  }
  fence_async_proxy();
  __syncthreads();

  // The scheduler waits for the previous kernel, and so does whoever could read global memory before it grants a stage.
  if (warp >= CONSUMER_THREADS / 32) {
    if constexpr (WGMMA) shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 8) schedule();
    else if (WGMMA && warp == 9) relay_tokens();
    else if (warp != 9) gather_tokens(args, warp == 10);
    if constexpr (!BULK) wait_for_copies();
  } else {
    if (!FP8 && warp == 1) prefetch_small_x(args);
    if constexpr (WGMMA) grow_registers<CONSUMER_REGISTERS>();
    consume();
  }
}
