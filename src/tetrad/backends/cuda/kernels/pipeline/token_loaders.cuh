// The warps that gather each item's token rows into the ring, and fetch its epilogue data; and the fence warp.
#pragma once
#include "pipeline/handover.cuh"
#include "pipeline/weight_loader.cuh"

// Eight threads copy one line of a token. Columns past K become zeros. So do the tokens that fill up the width,
// because zeros draw less power, and power sets the clock. `rows` holds offsets in units of 16 bytes.
template <int WIDTH>
DEV void gather(Ring& ring, const WorkItem& item, const Gemm& gemm, const u32 (&rows)[WIDTHS]) {
  constexpr int LINES = TOKEN_BYTES / LINE_BYTES, LINE_COLUMNS = SUBTILE_COLUMNS / LINES;
  const u32 thread = threadIdx.x % TOKEN_LOADER_THREADS, token = thread / 8, split_k = item.split_k;
  const u32 swizzled = STAGE_TOKENS_START + token * LINE_BYTES + (thread % 8 ^ token) * 16;
  const int last_k = (item.first_k_tile + item.tile_stages * split_k - 1) * SUBTILE_COLUMNS;
  // My 16 bytes of a line lie in the row if the line starts before this. A converted row has whole lines.
  const int my_end = gemm.k - (Input::CONVERTED ? 0 : thread % 8 * (LINE_COLUMNS / 8));
  const int my_end_in_last_row = WIDTH - 8 + token < item.tokens ? my_end : 0;
  int stages = item.stages, k = item.first_k_tile * SUBTILE_COLUMNS;
#pragma unroll 1
  do {
    ring.advance(stage_bytes(WIDTH, split_k));
    barrier_wait(ring.granted(), ring.parity());
    u32 to = ring.address() + swizzled, k_tiles = split_k;
#pragma unroll 1
    do {
      const char* x = gemm.x + thread % 8 * 16 + k * (u32)Input::VALUE_BYTES;
      pin(x);
#pragma unroll
      for (int i = 0; i < WIDTH / 8; ++i) {
        const char* from = row_address(x, rows[i], 16);
        const int end = i == WIDTH / 8 - 1 ? my_end_in_last_row : my_end;
        const u32 line = to + i * 8 * LINE_BYTES;
        copy_16(line, from, k >= end);
        if constexpr (LINES == 2) copy_16(line + WIDTH * LINE_BYTES, from + LINE_BYTES, k + LINE_COLUMNS >= end);
      }
      k = k == last_k ? 0 : k + SUBTILE_COLUMNS;  // each tile starts again at column 0
      to += WIDTH * TOKEN_BYTES;
    } while (WIDTH * 2 <= MAX_SPLIT_TOKENS && --k_tiles);
    barrier_arrive_after_copies(ring.landed());
  } while (--stages);
}

// A number for each of an item's tokens, spread over a warp: token t's is in of_lane[t / 32] of lane t % 32.
struct PerToken {
  u32 of_lane[LANE_ROUTES];

  // Of token 8 * eighth + offset.
  DEV u32 get(int eighth, int offset) const {
    return __shfl_sync(ALL_LANES, of_lane[eighth / 4], eighth % 4 * 8 + offset);
  }
};

// Padding is out of range.
DEV PerToken read_routes(const GemmArgs& args, const WorkItem& item) {
  PerToken routes;
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < LANE_ROUTES; ++i) {
    const int token = i * 32 + lane, slot = item.first_slot + token;
    routes.of_lane[i] = token < item.tokens ? slot : ~0u;
    if (!DENSE && token < item.tokens && args.sorted_ids) routes.of_lane[i] = args.sorted_ids[slot];
  }
  return routes;
}

// In units of 16 bytes, which is why x may span at most 64 GiB.
// A route that is out of range reads row 0, and its results are not stored.
DEV PerToken row_offsets(const GemmArgs& args, const Gemm& gemm, PerToken routes) {
#pragma unroll
  for (u32& each : routes.of_lane)
    each = each < args.routes ? (DENSE ? each : each / gemm.top_k) * (gemm.x_stride / 16) : 0;
  return routes;
}

DEV void publish_routes(const ItemQueue& queue, const PerToken& routes) {
#pragma unroll
  for (int i = 0; i < LANE_ROUTES; ++i) queue.epilogue_data().routes[i * 32 + lane_index()] = routes.of_lane[i];
  warp_arrive(queue.fetched());
}

template <class Decoder>
DEV void fetch_row_scales(const ItemQueue& queue, const Gemm& gemm, const WorkItem& item) {
  using Format = typename Decoder::Format;
  constexpr u32 PANEL_BYTES = PANEL_ROWS * Format::ROW_SCALE_BYTES;
  const u32 first = (u32)item.first_slab / 2 * PANEL_BYTES;
  const u32 bytes = Format::GLOBAL_SCALE_BYTES + ceil_div(item.end_slab, 2) * PANEL_BYTES - first;
  const char* from = gemm.row_scales<Format>(item.expert) + first;
  wait_for_previous_kernel();
  if constexpr (!BULK) {
    const u32 to = shared_address(queue.epilogue_data().scales);
    copy_by_warp<ITEM_ROW_SCALE_BYTES>(to, from, bytes, policy_evict_normal());
    barrier_arrive_after_copies(queue.fetched());
  } else if (elect_lane()) {
    barrier_arrive_expecting(queue.fetched(), bytes);
    copy_bulk(shared_address(queue.epilogue_data().scales), from, bytes, queue.fetched(), policy_evict_normal());
  }
  __syncwarp();
}

template <class Kind>
DEV void fetch_token_scales(const ItemQueue& queue, const Gemm& gemm, const WorkItem& item, const PerToken& offsets) {
  if constexpr (Kind::CONVERTED) {
#pragma unroll
    for (int i = 0; i < LANE_ROUTES; ++i) {
      const int token = i * 32 + lane_index();
      const char* from = row_address(gemm.x + Kind::token_scale_offset(gemm.k), offsets.of_lane[i], 16);
      copy_16(queue.epilogue_data().token_scale(token), from, token >= item.tokens || is_conversion(item));
    }
    barrier_arrive_after_copies(queue.fetched());
  }
}

// Both warps gather. Of the epilogue data, the first brings the routes, and the second the scales.
DEV void load_tokens(const GemmArgs& args, bool first_warp) {
  Ring ring;
  for (ItemQueue queue;;) {
    const WorkItem item = queue.front();
    if (!item.tokens) return wait_for_copies();
    const Gemm& gemm = args.gemms[item.gemm];
    const PerToken routes = read_routes(args, item);
    if (first_warp) publish_routes(queue, routes);
    else with_decoder(item.gemm, [&]<class Decoder>() { fetch_row_scales<Decoder>(queue, gemm, item); });
    const ItemQueue at_item = queue;
    queue.pop();

    const PerToken offsets = row_offsets(args, gemm, routes);
    u32 my_rows[WIDTHS];
#pragma unroll
    for (int i = 0; i < WIDTHS; ++i) my_rows[i] = offsets.get(i, threadIdx.x % TOKEN_LOADER_THREADS / 8);
    if (item.gemm == 1 && !is_conversion(item)) wait_for_intermediate(args, item);
    if (!first_warp) fetch_token_scales<Input>(at_item, gemm, item, offsets);
    if (!is_conversion(item)) with_width(item.width(), [&]<int WIDTH>() { gather<WIDTH>(ring, item, gemm, my_rows); });
  }
}

// The gathered bytes are written through the generic proxy and wgmma reads through the async one, so a proxy fence
// has to come between. It drains the issuing warp's memory operations, which a warp with nothing else to do can afford.
DEV void fence_tokens() {
  Ring ring;
  for (ItemQueue queue;;) {
    const WorkItem item = queue.front();
    if (!item.tokens) return;
    queue.pop();
#pragma unroll 1
    for (int stage = 0; stage < item.stages; ++stage) {
      ring.count_stage();
      barrier_wait(ring.landed(), ring.parity());
      fence_async_proxy();
      warp_arrive(ring.full());
    }
  }
}

// A small x is asked for while the routing kernel runs. Later, its first reads would queue behind all the weights
// that the blocks request at their start, and no block could begin until most of those had arrived.
DEV void prefetch_small_x(const GemmArgs& args) {
  constexpr u32 MAX_BYTES = 4 << 20;  // about what memory delivers before the plan is ready
  const Gemm& gemm = args.gemms[0];
  const u32 rows = args.routes / gemm.top_k, row = lane_index() * gridDim.x + blockIdx.x;
  if (row < rows && (u64)rows * gemm.k * Input::VALUE_BYTES <= MAX_BYTES)
    prefetch_bulk(row_address(gemm.x, row, gemm.x_stride), gemm.k * Input::VALUE_BYTES);
  __syncwarp();
}
