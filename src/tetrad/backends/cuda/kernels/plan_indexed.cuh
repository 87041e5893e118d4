// The plan of the indexed form, which has one expert id for each block of `block_m` slots. The contiguous form is the
// case of block_m = 1 and no sorted ids. Whatever is out of range is skipped.
// One thread block runs it. Below, "block" means only a block of slots.
#pragma once
#include "routing/runs.cuh"

struct PlanIndexedArgs {
  Plan* plan;
  const int* expert_ids;
  const int* sorted_ids;  // null: every slot is live
  const int* live_slots;  // null: all of them
  int blocks, block_m, slots, routes, experts;
};

// How many of a block's `size` slots come before its padding. Up to 128 slots, two rounds of independent loads.
DEV int live_prefix(const int* ids, int size, int routes) {
  int live = 0;
  for (int base = 0; base < size; base += 128) {
#pragma unroll
    for (int i = 8; i <= 128; i += 8) live += base + i < size && (u32)ids[base + i] < routes ? 8 : 0;
  }
  const int from = live;
#pragma unroll
  for (int i = 0; i < 8; ++i) live += from + i < size && (u32)ids[from + i] < routes;
  return live;
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) tetrad_plan_indexed(const PlanIndexedArgs args) {
  __shared__ int starts[MAX_THREADS + 1];  // the first block of each run in this batch of runs, and of the next
  const int thread = threadIdx.x, threads = blockDim.x;
  wait_for_previous_kernel();
  start_next_kernel();
  if (args.sorted_ids && thread * 8 < args.slots) prefetch(args.sorted_ids + thread * 8);

  // Each thread looks for the starts of runs in its own span of blocks. Past the live slots, ids are junk.
  const int span = ceil_div(args.blocks, threads);
  const int begin = min(thread * span, args.blocks), end = min(begin + span, args.blocks);
  const int slots = args.live_slots ? min(max(*args.live_slots, 0), args.slots) : args.slots;
  auto starts_run = [&](int block) {
    return (block == 0 || args.expert_ids[block] != args.expert_ids[block - 1]) & (block * args.block_m < slots);
  };
  int mine = 0;
#pragma unroll 4
  for (int block = begin; block < end; ++block) mine += starts_run(block);
  const Sums runs = block_sums(mine);

  int base = 0, listed = 0;
  do {
    // One batch of runs, one for each thread. Runs of earlier batches have negative numbers.
    for (int block = begin, run = runs.before - base; run < runs.before + mine - base && run <= threads; ++block)
      if (starts_run(block) && run++ >= 0) starts[run - 1] = block;
    __syncthreads();
    int expert = 0, first = 0, count = 0;
    if (base + thread < runs.total) {
      expert = args.expert_ids[starts[thread]];
      first = starts[thread] * args.block_m;
      const int stop = base + thread + 1 < runs.total ? starts[thread + 1] * args.block_m : slots;
      if ((u32)expert < args.experts) count = stop - first;
      if (count && args.sorted_ids) {
        const int whole = (count - 1) / args.block_m * args.block_m;
        count = whole + live_prefix(args.sorted_ids + first + whole, count - whole, args.routes);
      }
    }
    listed = append_runs(args.plan, listed, expert, first, count);
    base += threads;
  } while (base < runs.total);
}
