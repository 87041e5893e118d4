// What the routing kernels share. Each turns its form into runs of slots that have one expert, and these into a Plan.
// Their blocks are whole warps. Nothing depends on timing, so the same routing always gives the same plan.
#pragma once
#include "common/warp.cuh"
#include "ptx/copies.cuh"
#include "ptx/threads.cuh"
#include "routing/plan.cuh"

constexpr int MAX_THREADS = 1024;

struct Sums { int before, total; };

// Over the threads of the block.
DEV Sums block_sums(int value) {
  __shared__ int of_warp[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, running = warp_running_sum(value);
  __syncthreads();
  if (lane == 31) of_warp[warp] = running;
  __syncthreads();
  const int sum = lane < blockDim.x / 32 ? of_warp[lane] : 0;
  return {.before = __reduce_add_sync(ALL_LANES, lane < warp ? sum : 0) + running - value,
          .total = __reduce_add_sync(ALL_LANES, sum)};
}

// Appends one run per thread (0 tokens for none) to the `listed` chunks, widest first, and returns the new length.
// A long run becomes chunks of nearly equal width. They stay adjacent, so that their tiles meet the weights in L2.
DEV int append_runs(Plan* plan, int listed, int expert, int first_slot, int tokens) {
  // A counting sort into buckets: the long runs, then one for each width.
  __shared__ int places[MAX_THREADS];  // [bucket][warp]
  const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
  const int chunks = ceil_div(tokens, MAX_WIDTH), eights = ceil_div(tokens, 8);
  const int bucket = chunks > 1 ? 0 : ANY_WIDTH - eights;
  int& place = places[bucket * warps + threadIdx.x / 32];

  __syncthreads();
  places[threadIdx.x] = 0;
  const u32 peers = __match_any_sync(ALL_LANES, bucket);
  const int long_chunks = warp_running_sum(chunks > 1 ? chunks : 0);
  const int through_mine = chunks > 1 ? long_chunks : __popc(peers << (31 - lane)) * chunks;  // in my bucket and warp
  __syncthreads();
  if (peers >> lane == 1) place = through_mine;  // the last of the peers
  __syncthreads();
  const Sums sums = block_sums(places[threadIdx.x]);
  places[threadIdx.x] = sums.before;
  __syncthreads();

  Chunk* chunk = plan->chunks() + listed + place + through_mine - chunks;
  for (int left = chunks; left > 0; --left) {
    const int size = left == 1 ? tokens : ceil_div(tokens, 8 * left) * 8;
    *chunk++ = {.expert = (u16)expert, .shares_weights = chunks > 1, .first_slot = first_slot, .tokens = size};
    first_slot += size, tokens -= size;
  }
  if (threadIdx.x <= WIDTHS) plan->tail[threadIdx.x] = sums.total - places[(ANY_WIDTH - threadIdx.x) * warps];
  if (threadIdx.x == 0) plan->next_item = 0, plan->tail[ANY_WIDTH] = listed + sums.total;
  return listed + sums.total;
}
