// The scheduler warp of a routed GEMM: it claims work items from the launch's one queue, and lists them for the others.
//
// The queue runs through the chunks once per GEMM, and gets finer towards the end so that SMs finish together:
//
//     | chunks in whole items ............................ | in halves | in quarters |
//
// An item is made finer by holding fewer tiles (short K) or a tile of fewer slabs with its K split (long K).
// The cut depends only on the plan, the shape and the grid, never on which block claims what.
// Any items of handover.cuh lie between a layer's two GEMMs.
#pragma once
#include "pipeline/handover.cuh"
#include "pipeline/weight_loader.cuh"

constexpr int LEVELS = 3;            // whole items, halves and quarters
constexpr int MIN_ITEM_STAGES = 16;  // in a whole item: they cover the latency of the next claim
constexpr int MIN_SPLIT_STAGES = 4;  // in a split tile: they pay for adding it up
constexpr int FIRST_GEMM_WAVES = 3;  // beyond this, the second GEMM's items even out the end of the first

// Where the halves and the quarters start, in percent of a wave from the end. Finer ends more evenly, but costs more.
constexpr int HALVES_PERCENT = 80, QUARTERS_PERCENT = 30;

// A split multiplies the token bytes loaded per weight byte. These are the most tokens times split_k that it is worth
// in a busy launch. One whose SMs would otherwise idle goes up to MAX_SPLIT_TOKENS.
constexpr int BUSY_HALVES = MAX_SPLIT_TOKENS < 128 ? MAX_SPLIT_TOKENS : 128, BUSY_QUARTERS = BUSY_HALVES < 64 ? 32 : 64;

// As many as the epilogue data has row scales for.
template <class Decoder>
constexpr int MAX_ITEM_TILES = ITEM_ROW_SCALE_BYTES / (2 * PANEL_ROWS * (Decoder::Format::ROW_SCALE_BYTES > 1 ? 2 : 1));

template <int GEMMS>
DEV void schedule(const GemmArgs& args) {
  // Lane LEVELS * gemm + level describes that section of the queue. First, what it can know without the plan.
  const int lane = lane_index(), which = min(lane / LEVELS, GEMMS - 1), level = lane % LEVELS, sms = gridDim.x;
  const Gemm& gemm = args.gemms[which];
  int split_k = args.may_split ? 1 << level : 1;
  while (split_k > 1 && gemm.k_tiles() < split_k * MIN_SPLIT_STAGES) split_k /= 2;
  const int tile_stages = ceil_div(gemm.k_tiles(), split_k), tiles = ceil_div(gemm.panels() * split_k, 2);
  const int max_item_tiles = which == 0 ? MAX_ITEM_TILES<FirstDecoder> : MAX_ITEM_TILES<SecondDecoder>;
  const int item_tiles = min(ceil_div(MIN_ITEM_STAGES >> level, tile_stages), max_item_tiles);
  const u32 chunk_items = ceil_div(tiles, item_tiles);
  const int whole_items = __shfl_sync(ALL_LANES, chunk_items, which * LEVELS);
  // Chunks from this section's start to the GEMM's end.
  u32 wanted_chunks = ceil_div(sms * (level == 1 ? HALVES_PERCENT : QUARTERS_PERCENT), 100 * whole_items);
  pin(wanted_chunks);  // so that the divisions happen while the routing kernel runs

  wait_for_previous_kernel();
  Plan* plan = args.plan;
  auto claim = [&] { return elect_lane() ? atomicAdd(&plan->next_item, 1) : 0; };  // the sum over the lanes counts
  int number = claim();

  // Each section's chunks, and its items' numbers.
  const int tail = plan->tail[min(lane, ANY_WIDTH)];
  const int chunks = __shfl_sync(ALL_LANES, tail, ANY_WIDTH), work = chunks * whole_items;
  const bool idle = split_k == 2 ? work <= 2 * sms : 2 * work <= sms;
  const int split_tokens = idle ? MAX_SPLIT_TOKENS : split_k == 2 ? BUSY_HALVES : BUSY_QUARTERS;
  const int narrow_chunks = __shfl_sync(ALL_LANES, tail, split_k == 1 ? ANY_WIDTH : split_tokens / split_k / 8);
  const bool refine = which == GEMMS - 1 || work < FIRST_GEMM_WAVES * sms;
  const int first_chunk = level == 0 ? 0 : chunks - (refine ? min((int)wanted_chunks, narrow_chunks) : 0);
  const int next_chunk = __shfl_sync(ALL_LANES, first_chunk, lane + 1);
  const int end_chunk = level == LEVELS - 1 ? chunks : next_chunk;
  const int size = lane < GEMMS * LEVELS ? (end_chunk - first_chunk) * chunk_items : 0;
  const int stop = warp_running_sum(size);
  const int start = stop - size, slabs = tile_slabs(split_k), end_slab = 2 * gemm.panels();
  const Conversions conversions(chunks, lane, tail);

  ItemQueue queue;
  for (LoaderRing ring;;) {
    number = __reduce_add_sync(ALL_LANES, number);
    if constexpr (Input::CONVERTED && GEMMS == 2) {
      const int after_first_gemm = number - __shfl_sync(ALL_LANES, stop, LEVELS - 1);
      if (conversions.has(after_first_gemm)) {
        queue.push(conversions.item(plan, after_first_gemm));
        queue.wait_for_room();
        number = claim();
        __syncwarp();
        continue;
      }
      if (after_first_gemm >= 0) number -= conversions.count();
    }

    // Every lane works out the item as if it were in its own section. The lane whose section has it is then asked.
    const int section = __popc(__ballot_sync(ALL_LANES, number >= stop));
    if (section == 32) break;
    const u32 within = number - start, chunk_offset = within / chunk_items;
    const int tile = (within - chunk_offset * chunk_items) * item_tiles, count = min(item_tiles, tiles - tile);
    auto ask = [&](int value) { return __shfl_sync(ALL_LANES, value, section); };
    const int index = ask(first_chunk + chunk_offset);
    const Chunk chunk = plan->chunks()[index];
    const WorkItem item = {.tokens = chunk.tokens, .first_slot = chunk.first_slot, .chunk = index,
                           .expert = chunk.expert, .gemm = section >= LEVELS, .split_k = ask(split_k),
                           .tile_stages = ask(tile_stages), .first_slab = ask(tile * slabs),
                           .end_slab = ask(min((tile + count) * slabs, end_slab)), .stages = ask(count * tile_stages)};
    queue.push(item);
    load_weights(ring, args.gemms[item.gemm], item, chunk.shares_weights);
    queue.wait_for_room();
    // Near the end, a block that still waits for the first GEMM leaves the next item to the others.
    if (section > LEVELS) barrier_wait(ring.landed(), ring.parity());
    number = claim();
    __syncwarp();
  }
  queue.push({});
}
