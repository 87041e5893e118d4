// A stable counting sort of a router's routes by local expert, for `align` or for a layer.
// Blocks never talk to each other: each counts all routes, which is cheap, and places its own slice, which is not.
// For a layer there is one more block, which writes the plan.
#pragma once
#include "routing/runs.cuh"
#include "routing/top_k.cuh"

constexpr int MAX_EXPERTS = 4096;  // each has two counters in shared memory

struct SortArgs {
  TopKIds routing;
  int* sorted_ids;
  Plan* plan;       // for a layer; null for `align`
  int* expert_ids;  // these two for `align`; null for a layer
  int* live_slots;
  int routes, block_m, slots;
};

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) tetrad_sort_routes(const SortArgs args) {
  __shared__ int cursor[MAX_EXPERTS];  // first the routes before this block's slice, then the slot of the next one
  __shared__ int later[MAX_EXPERTS];   // the other routes
  const int thread = threadIdx.x, threads = blockDim.x, lane = thread % 32, experts = args.routing.experts;
  const int slice = ceil_div(args.routes, gridDim.x - (args.plan != nullptr));  // the planning block gets none
  const int begin = min((int)blockIdx.x * slice, args.routes), end = min(begin + slice, args.routes);
  for (int expert = thread; expert < experts; expert += threads) cursor[expert] = later[expert] = 0;
  wait_for_previous_kernel();
  start_next_kernel();
  if (args.routing.expert_map && thread * 8 < args.routing.global_experts)
    prefetch(args.routing.expert_map + thread * 8);
  __syncthreads();

  // Count every expert's routes.
  constexpr int IN_FLIGHT = 8;
  for (int base = thread; base < args.routes; base += IN_FLIGHT * threads) {
    int expert[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) expert[i] = args.routing.expert(min(base + i * threads, args.routes - 1));
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int route = base + i * threads;
      if (route < args.routes && expert[i] >= 0) atomicAdd((route < begin ? cursor : later) + expert[i], 1);
    }
  }
  __syncthreads();

  // Give each expert its run of slots.
  int used = 0;
  for (int base = 0, listed = 0; base < experts; base += threads) {
    const int expert = base + thread, count = expert < experts ? cursor[expert] + later[expert] : 0;
    const int padded = ceil_div(count, args.block_m) * args.block_m;
    const Sums sums = block_sums(padded);
    const int first = used + sums.before;
    used += sums.total;
    if (expert < experts) cursor[expert] += first;
    if (args.plan && blockIdx.x == gridDim.x - 1) listed = append_runs(args.plan, listed, expert, first, count);
    if (padded > count && expert % gridDim.x == blockIdx.x)
      for (int slot = first + count; slot < first + padded; ++slot) args.sorted_ids[slot] = args.routes;
  }

  // Place this block's slice.
  for (int base = begin; base < end; base += threads) {
    const int route = base + thread, expert = route < end ? args.routing.expert(route) : -1;
    const u32 peers = __match_any_sync(ALL_LANES, expert);
    const int leader = __ffs(peers) - 1;
    int slot = 0;
    for (int turn = 0; turn * 32 < min(end - base, threads); ++turn) {  // warps take turns: the sort is stable
      __syncthreads();
      if (turn == thread / 32 && lane == leader && expert >= 0) slot = atomicAdd(cursor + expert, __popc(peers));
    }
    slot = __shfl_sync(ALL_LANES, slot, leader) + __popc(peers << (31 - lane)) - 1;
    if (expert >= 0) args.sorted_ids[slot] = route;
    if (expert >= 0 && args.expert_ids && slot % args.block_m == 0) args.expert_ids[slot / args.block_m] = expert;
  }

  // For `align`, mark the rest as padding.
  if (args.plan) return;
  const int mine = blockIdx.x * threads + thread, all = gridDim.x * threads;
  if (mine == 0) *args.live_slots = used;
  for (int slot = used + mine; slot < args.slots; slot += all) args.sorted_ids[slot] = args.routes;
  for (int block = used / args.block_m + mine; block < ceil_div(args.slots, args.block_m); block += all)
    args.expert_ids[block] = -1;
}
