// The scheduler warp: claims work items from the launch's one queue, and lists them for the other warps.
//
// The queue runs through the chunks once per GEMM, and gets finer towards the end so that SMs finish together:
//
//     | chunks in whole items ............................ | in halves | in quarters |
//
// An item is made finer by holding fewer tiles (short K) or a tile of fewer slabs with its K split (long K).
// The cut depends only on the plan, the shape and the grid, never on which block claims what.
// With FP8, the items that quantize each chunk's intermediate lie between a layer's two GEMMs.
#pragma once
#include "load.cuh"

constexpr int LEVELS = 3;
constexpr int ITEM_STEPS = 16;       // stages in a whole item, at least: they cover the latency of the next claim
constexpr int SPLIT_STEPS = 4;       // stages in a split tile, at least: they pay for its reduction
constexpr int FIRST_GEMM_WAVES = 3;  // beyond this, the second GEMM's items even out the end of the first
constexpr int ITEM_TILES = ITEM_FACTORS / (2 * PANEL_ROWS * (GROUP ? 1 : 2));  // at most

// Where the halves and the quarters start, in percent of a wave from the end. Finer ends more evenly, but costs more.
constexpr int HALVES_PERCENT = 80, QUARTERS_PERCENT = 30;

// A split multiplies the token bytes loaded per weight byte. These are the most tokens times split that it is worth
// in a busy launch. One whose SMs would otherwise idle goes up to MAX_SPLIT_TOKENS.
constexpr int BUSY_HALVES = MAX_SPLIT_TOKENS < 128 ? MAX_SPLIT_TOKENS : 128, BUSY_QUARTERS = BUSY_HALVES < 64 ? 32 : 64;

DEV Item quantizing_item(const Chunk& chunk, int index, int part, int halvings) {
  const int begin = chunk.count * part >> halvings, end = chunk.count * (part + 1) >> halvings;
  return {chunk.count, chunk.first, index, chunk.expert, 1, 1, end - begin, 0, 2, 0, begin};
}

template <int GEMMS>
DEV void schedule(const GemmArgs& args) {
  // Lane LEVELS * gemm + level describes that stretch of the queue.
  const int lane = lane_index(), which = min(lane / LEVELS, GEMMS - 1), level = lane % LEVELS, sms = gridDim.x;
  const Gemm& gemm = args.gemms[which];
  int split = args.may_split ? 1 << level : 1;
  while (split > 1 && gemm.depth() < split * SPLIT_STEPS) split /= 2;
  const int steps = ceil_div(gemm.depth(), split), tiles = ceil_div(gemm.panels() * split, 2);
  const int span = min(ceil_div(ITEM_STEPS >> level, steps), ITEM_TILES);  // tiles per item
  const u32 items = ceil_div(tiles, span);                                 // per chunk
  const int whole_items = __shfl_sync(ALL_LANES, items, which * LEVELS);
  u32 wanted = ceil_div(sms * (level == 1 ? HALVES_PERCENT : QUARTERS_PERCENT), 100 * whole_items);
  pin(wanted);  // chunks from this stretch to the end; the divisions happen while the routing kernel runs

  wait_for_previous_kernel();
  Plan* plan = args.plan;
  auto claim = [&] { return elect_lane() ? atomicAdd(&plan->ticket, 1) : 0; };
  int ticket = claim();
  const int tails = plan->tail[min(lane, ANY_WIDTH)];
  const int chunks = __shfl_sync(ALL_LANES, tails, ANY_WIDTH), work = chunks * whole_items;
  const bool idle = split == 2 ? work <= 2 * sms : 2 * work <= sms;
  const int tokens = idle ? MAX_SPLIT_TOKENS : split == 2 ? BUSY_HALVES : BUSY_QUARTERS;
  const int narrow = __shfl_sync(ALL_LANES, tails, split == 1 ? ANY_WIDTH : tokens / split / 8);
  const bool refine = which == GEMMS - 1 || work < FIRST_GEMM_WAVES * sms;
  const int first_chunk = level == 0 ? 0 : chunks - (refine ? min((int)wanted, narrow) : 0);
  const int next_chunk = __shfl_sync(ALL_LANES, first_chunk, lane + 1);
  const int size = lane < GEMMS * LEVELS ? ((level == LEVELS - 1 ? chunks : next_chunk) - first_chunk) * items : 0;
  const int stop = warp_running_sum(size);
  const int start = stop - size, slabs = tile_slabs(split), end_slab = 2 * gemm.panels();
  // Up to 16 tokens are quantized at a time, so chunks are halved if any has more, and again if any has over 48.
  const int halvings = FP8 ? __popc(__ballot_sync(ALL_LANES, (lane == 2 || lane == 6) && tails < chunks)) : 0;

  ItemQueue queue;
  for (LoaderRing ring;;) {
    ticket = __reduce_add_sync(ALL_LANES, ticket);
    if constexpr (FP8 && GEMMS == 2) {
      const int between = ticket - __shfl_sync(ALL_LANES, stop, LEVELS - 1), index = between >> halvings;
      if (between >= 0 && index < chunks) {
        queue.push(quantizing_item(plan->chunks()[index], index, between - (index << halvings), halvings));
        queue.wait_for_room();
        ticket = claim();
        __syncwarp();
        continue;
      }
      if (between >= 0) ticket -= chunks << halvings;
    }
    const int owner = __popc(__ballot_sync(ALL_LANES, ticket >= stop));
    if (owner == 32) break;
    const u32 mine = ticket - start, chunk_offset = mine / items;
    const int tile = (mine - chunk_offset * items) * span, count = min(span, tiles - tile);
    auto owners = [&](int value) { return __shfl_sync(ALL_LANES, value, owner); };
    const int index = owners(first_chunk + chunk_offset);
    const Chunk chunk = plan->chunks()[index];
    const Item item = {chunk.count, chunk.first, index, chunk.expert, owner >= LEVELS, owners(split), owners(steps),
                       owners(tile * slabs), owners(min((tile + count) * slabs, end_slab)), owners(count * steps)};
    queue.push(item);
    load_weights(ring, args.gemms[item.gemm], item, chunk.shared);
    queue.wait_for_room();
    // Near the end, a block that still waits for the first GEMM leaves the next item to the others.
    if (owner > LEVELS) barrier_wait(ring.landed(), ring.parity());
    ticket = claim();
    __syncwarp();
  }
  queue.push({});
}
