// The routing kernels. Each turns one routing form into runs of slots that share an expert, and the runs into a Plan.
// Ids, counts and maps are untrusted: whatever is out of range is skipped. Blocks are whole warps, up to 1024 threads.
// Nothing depends on timing, so the same routing always gives the same plan.
#pragma once
#include "plan.cuh"

constexpr int MAX_THREADS = 1024;
constexpr int MAX_EXPERTS = 4096;  // sort_routes keeps two counters per expert in shared memory

struct Sums { int before, total; };

DEV Sums block_sums(int value) {
  __shared__ int of_warp[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, running = warp_running_sum(value);
  __syncthreads();
  if (lane == 31) of_warp[warp] = running;
  __syncthreads();
  const int sum = lane < blockDim.x / 32 ? of_warp[lane] : 0;
  return {__reduce_add_sync(ALL_LANES, lane < warp ? sum : 0) + running - value, __reduce_add_sync(ALL_LANES, sum)};
}

// Appends one run per thread (count 0 for none) to the `listed` chunks, widest first, and returns the new length.
// A long run becomes chunks of nearly equal width. They stay adjacent, so that their tiles meet the weights in L2.
DEV int append_runs(Plan* plan, int listed, int expert, int first, int count) {
  __shared__ int places[MAX_THREADS];  // [bucket][warp]
  const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
  const int parts = ceil_div(count, MAX_WIDTH), eights = ceil_div(count, 8);
  const int bucket = parts > 1 ? 0 : ANY_WIDTH - eights;
  int& place = places[bucket * warps + threadIdx.x / 32];

  __syncthreads();
  places[threadIdx.x] = 0;
  const u32 peers = __match_any_sync(ALL_LANES, bucket);
  const int long_parts = warp_running_sum(parts > 1 ? parts : 0);
  const int through_mine = parts > 1 ? long_parts : __popc(peers << (31 - lane)) * parts;
  __syncthreads();
  if (peers >> lane == 1) place = through_mine;
  __syncthreads();
  const Sums sums = block_sums(places[threadIdx.x]);
  places[threadIdx.x] = sums.before;
  __syncthreads();

  Chunk* chunk = plan->chunks() + listed + place + through_mine - parts;
  for (int left = parts; left > 0; --left) {
    const int size = left == 1 ? count : ceil_div(count, 8 * left) * 8;
    *chunk++ = {(u16)expert, parts > 1, first, size, 0};
    first += size, count -= size;
  }
  if (threadIdx.x <= WIDTHS) plan->tail[threadIdx.x] = sums.total - places[(ANY_WIDTH - threadIdx.x) * warps];
  if (threadIdx.x == 0) plan->ticket = 0, plan->tail[ANY_WIDTH] = listed + sums.total;
  return listed + sums.total;
}

// Masked form: expert e owns the first counts[e] of its `capacity` slots. One block.

struct CountsArgs {
  Plan* plan;
  const int* counts;
  int experts, capacity;
};

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) plan_counts(const CountsArgs args) {
  wait_for_previous_kernel();
  start_next_kernel();
  for (int base = 0, listed = 0; base < args.experts; base += blockDim.x) {
    const int expert = min(base + (int)threadIdx.x, args.experts);
    const int count = expert < args.experts ? min(max(args.counts[expert], 0), args.capacity) : 0;
    listed = append_runs(args.plan, listed, expert, expert * args.capacity, count);
  }
}

// Indexed form: one expert id per `block_m` slots. The contiguous form is the case of block_m = 1 and no id list.
// One block.

struct BlocksArgs {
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

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) plan_blocks(const BlocksArgs args) {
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

// Top-k form: a stable counting sort of the routes by local expert, for `align` or for a layer.
// Blocks never talk to each other: each counts all routes, which is cheap, and places its own slice, which is not.

struct TopK {
  const void* ids;
  const int* expert_map;  // null: ids are local
  int wide;               // ids are int64
  int known;              // valid ids are below this
  int experts;            // local experts
  int top_k;

  // The local expert of a route, or -1.
  DEV int expert(int route) const {
    const long long id = wide ? ((const long long*)ids)[route] : ((const int*)ids)[route];
    const int local = (u64)id >= (u64)known ? -1 : expert_map ? expert_map[id] : (int)id;
    return (u32)local < experts ? local : -1;
  }
};

struct SortArgs {
  TopK top_k;
  int* sorted_ids;
  Plan* plan;       // for a layer; null for `align`
  int* expert_ids;  // these two for `align`; null for a layer
  int* live_slots;
  int routes, block_m, slots;
};

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) sort_routes(const SortArgs args) {
  __shared__ int cursor[MAX_EXPERTS];  // first the routes before this block's slice, then the slot of the next one
  __shared__ int later[MAX_EXPERTS];
  const int thread = threadIdx.x, threads = blockDim.x, lane = thread % 32, experts = args.top_k.experts;
  const int slice = ceil_div(args.routes, gridDim.x - (args.plan != nullptr));  // the planning block gets none
  const int begin = min((int)blockIdx.x * slice, args.routes), end = min(begin + slice, args.routes);
  for (int expert = thread; expert < experts; expert += threads) cursor[expert] = later[expert] = 0;
  wait_for_previous_kernel();
  start_next_kernel();
  if (args.top_k.expert_map && thread * 8 < args.top_k.known) prefetch(args.top_k.expert_map + thread * 8);
  __syncthreads();

  constexpr int IN_FLIGHT = 8;
  for (int base = thread; base < args.routes; base += IN_FLIGHT * threads) {
    int expert[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) expert[i] = args.top_k.expert(min(base + i * threads, args.routes - 1));
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int route = base + i * threads;
      if (route < args.routes && expert[i] >= 0) atomicAdd((route < begin ? cursor : later) + expert[i], 1);
    }
  }
  __syncthreads();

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

  for (int base = begin; base < end; base += threads) {
    const int route = base + thread, expert = route < end ? args.top_k.expert(route) : -1;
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

  if (args.plan) return;
  const int mine = blockIdx.x * threads + thread, all = gridDim.x * threads;
  if (mine == 0) *args.live_slots = used;
  for (int slot = used + mine; slot < args.slots; slot += all) args.sorted_ids[slot] = args.routes;
  for (int block = used / args.block_m + mine; block < ceil_div(args.slots, args.block_m); block += all)
    args.expert_ids[block] = -1;
}
