// The scheduler warp: claims work items from the launch's one queue, and lists their tiles for the other warps.
//
// The queue runs through the chunks once per GEMM, and gets finer towards the end so that SMs finish together:
//
//     | chunks in whole items ............................ | in halves | in quarters |
//
// An item is made finer by holding fewer tiles (short K) or a tile of fewer slabs with its K split (long K).
// The cut depends only on the plan, the shape and the grid, never on which block claims what.
#pragma once
#include "load.cuh"

constexpr int LEVELS = 3;
constexpr int ITEM_STEPS = 8;       // stages in a whole item, at least: they cover the latency of the next claim
constexpr int SPLIT_STEPS = 4;      // stages in a split tile, at least: they pay for its reduction
constexpr int EARLY = 0;
constexpr int HALVES_PERCENT = 100;  // where the halves and the quarters start, in percent of a wave from the end
constexpr int QUARTERS_PERCENT = 50;
constexpr int FIRST_GEMM_WAVES = 3;  // beyond this, the second GEMM's items even out the end of the first

// A split multiplies the token bytes loaded per weight byte. The most tokens times split that this is worth in a
// busy launch, and the most that fit the ring three times, for a launch whose SMs would otherwise idle.
constexpr int BUSY_HALVES = 128;
constexpr int BUSY_QUARTERS = 64;
constexpr int MAX_SPLIT_TOKENS = 192;

template <int GEMMS>
DEV void schedule(const GemmArgs& args) {
  // Lane LEVELS * gemm + level describes that stretch of the queue.
  const int lane = lane_index(), which = min(lane / LEVELS, GEMMS - 1), level = lane % LEVELS, sms = gridDim.x;
  const Gemm& gemm = args.gemms[which];
  int split = args.may_split ? 1 << level : 1;
  while (split > 1 && gemm.depth() < split * SPLIT_STEPS) split /= 2;
  const int steps = ceil_div(gemm.depth(), split), tiles = ceil_div(gemm.panels() * split, 2);
  const int span = ceil_div(ITEM_STEPS >> level, steps), items = ceil_div(tiles, span);  // tiles per item, items per chunk
  const int whole_items = __shfl_sync(ALL_LANES, items, which * LEVELS);
  const int wanted = ceil_div(sms * (level == 1 ? HALVES_PERCENT : QUARTERS_PERCENT), 100 * whole_items);

  wait_for_previous_kernel();
  Plan* plan = args.plan;
  int ticket = lane == 0 ? atomicAdd(&plan->ticket, 1) : 0;
  const int tails = plan->tail[min(lane, ANY_WIDTH)];
  prefetch(plan->chunks());
  const int chunks = __shfl_sync(ALL_LANES, tails, ANY_WIDTH), work = chunks * whole_items;
  const bool idle = split == 2 ? work <= 2 * sms : 2 * work <= sms;
  const int tokens = idle ? MAX_SPLIT_TOKENS : split == 2 ? BUSY_HALVES : BUSY_QUARTERS;
  const int narrow = __shfl_sync(ALL_LANES, tails, split == 1 ? ANY_WIDTH : tokens / split / 8);
  const bool refine = which == GEMMS - 1 || work < FIRST_GEMM_WAVES * sms;
  const int first_chunk = level == 0 ? 0 : chunks - (refine ? min(wanted, narrow) : 0);
  const int next_chunk = __shfl_sync(ALL_LANES, first_chunk, lane + 1);
  const int size = lane < GEMMS * LEVELS ? ((level == LEVELS - 1 ? chunks : next_chunk) - first_chunk) * items : 0;
  const int stop = warp_running_sum(size);

  TileQueue queue;
  for (LoaderRing ring;;) {
    ticket = uniform(ticket);
    const int owner = __popc(__ballot_sync(ALL_LANES, ticket >= stop));
    if (owner == 32) break;
    auto owners = [&](int value) { return __shfl_sync(ALL_LANES, value, owner); };
    const int item = max(ticket - (stop - size), 0), index = owners(first_chunk + item / items);
    const int first_tile = owners(item % items * span), end_tile = min(first_tile + owners(span), owners(tiles));
    const int tile_split = owners(split), tile_steps = owners(steps), tile_gemm = owner / LEVELS;
    const Chunk chunk = plan->chunks()[index];
    const bool early = EARLY && (end_tile - first_tile) * tile_steps <= EARLY;
    if (early && lane == 0) ticket = atomicAdd(&plan->ticket, 1);

    int routes[MAX_WIDTH / 32];
#pragma unroll
    for (int i = 0; i < MAX_WIDTH / 32; ++i) {
      const int token = i * 32 + lane, slot = chunk.first + token;
      routes[i] = token >= chunk.count ? -1 : args.sorted_ids ? args.sorted_ids[slot] : slot;
    }
    for (int t = first_tile; t < end_tile; ++t) {
      Tile& tile = queue.back();
      const int slab = t * (4 >> tile_split / 2);
#pragma unroll
      for (int i = 0; i < MAX_WIDTH / 32; ++i) {
        const bool live = (u32)routes[i] < args.routes;
        tile.from[i * 32 + lane] = live ? (int)((u32)routes[i] / args.gemms[tile_gemm].top_k) : -1;
        tile.to[i * 32 + lane] = live ? routes[i] : -1;
      }
      if (lane == 0) {
        tile.width = ceil_div(chunk.count, 8) * 8, tile.split = tile_split, tile.steps = tile_steps, tile.slab = slab;
        tile.gemm = tile_gemm, tile.chunk = index, tile.expert = chunk.expert;
      }
      queue.push();
      load_weights(ring, args.gemms[tile_gemm], chunk, slab, tile_split, tile_steps);
    }
    if (!early && lane == 0) ticket = atomicAdd(&plan->ticket, 1);
    __syncwarp();
  }
  Tile& last = queue.back();
  if (lane == 0) last.width = 0;
  queue.push();
}
