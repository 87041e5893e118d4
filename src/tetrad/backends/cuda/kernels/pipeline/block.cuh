// The thread block that runs every GEMM. It is persistent, one per SM; any number of them may be resident.
// Its items come from a plan (gemm.cuh), or from its arguments (dense.cuh).
//
//   warps 0-7    two consumer warpgroups: decode, multiply, store        mainloop/, epilogue/
//   warp  8      scheduler: claims and lists items, loads their weights  scheduler.cuh, weight_loader.cuh
//   warp  9      fence warp: fences the gathered tokens for wgmma        token_loaders.cuh
//   warps 10-11  token loaders: gather rows, fetch the epilogue data     token_loaders.cuh
//
//   barrier   one per   waited on by      arrivals
//   listed    item      all other warps   the scheduler
//   fetched   item      consumers         the two token loaders; with token scales, each lane of the second too
//   retired   item      scheduler         the 11 other warps
//   granted   stage     token loaders     the scheduler, once the stage's bytes are free
//   landed    stage     fence warp        the token loaders' 64 threads
//   full      stage     consumers         the scheduler with the weights' bytes, and the fence warp
//   empty     stage     scheduler         the 8 consumer warps
//
// Without WGMMA there is no fence warp, and the token loaders' threads arrive at `full` themselves.
// Without BULK, each lane of a warp that copies arrives, in place of the warp with its bytes.
#pragma once
#include "mainloop/multiply.cuh"
#include "pipeline/token_loaders.cuh"

constexpr int GEMM_THREADS = CONSUMER_THREADS + 128, WARPS = GEMM_THREADS / 32;
constexpr int SCHEDULER_WARP = 8, FENCE_WARP = 9, FIRST_TOKEN_LOADER = 10;

// Each of the three warpgroups starts with a third of the SM's registers. With WGMMA, the loaders hand some over.
constexpr int LAUNCH_REGISTERS = 168;
constexpr int CONSUMER_REGISTERS = MAX_WIDTH > ROOMY_WIDTH ? 232 : 224;
constexpr int LOADER_REGISTERS = 3 * LAUNCH_REGISTERS - 2 * CONSUMER_REGISTERS;

DEV void init_barriers(int warp) {
  SharedMemory& shared = shared_memory();
  if (lane_index() == 0) {  // one per warp, because the lanes of a warp would take turns
#pragma unroll 1
    for (int i = warp; i < BARRIER_SETS; i += WARPS) {
      StageBarriers& stage = shared.stages[i];
      barrier_init(stage.granted, 1);
      barrier_init(stage.landed, TOKEN_LOADER_THREADS);
      barrier_init(stage.full, COPY_ARRIVALS + (WGMMA ? 1 : TOKEN_LOADER_THREADS));
      barrier_init(stage.empty, CONSUMER_THREADS / 32);
    }
    if (const int i = WARPS - 1 - warp; i < ITEM_SLOTS) {
      barrier_init(shared.listed[i], 1);
      barrier_init(shared.fetched[i], 1 + COPY_ARRIVALS + (TOKEN_SCALE_BYTES ? 32 : 0));
      barrier_init(shared.retired[i], WARPS - (WGMMA ? 1 : 2));
    }
  }
  fence_async_proxy();
  __syncthreads();
}

template <class Schedule, class Consume>
DEV void run_block(const GemmArgs& args, Schedule schedule, Consume consume) {
  const int warp = uniform(threadIdx.x / 32);
  init_barriers(warp);

  // The scheduler waits for the previous kernel, and so does whoever could read global memory before it grants a stage.
  if (warp >= SCHEDULER_WARP) {
    if constexpr (WGMMA) shrink_registers<LOADER_REGISTERS>();
    if (warp == SCHEDULER_WARP) schedule();
    else if (WGMMA && warp == FENCE_WARP) fence_tokens();
    else if (warp != FENCE_WARP) load_tokens(args, warp == FIRST_TOKEN_LOADER);
    if constexpr (!BULK) wait_for_copies();
  } else {
    if (!Input::CONVERTED && warp == 1) prefetch_small_x(args);  // converted rows are still being written
    if constexpr (WGMMA) grow_registers<CONSUMER_REGISTERS>();
    consume();
  }
}
