// Filling the ring and the notes: weights by bulk copies where the chip has them, token rows by a gather.
// These warps share issue slots with the consumers, which have none to spare, so their loops are kept very short.
#pragma once
#include "fp8_rows.cuh"
#include "pipeline.cuh"

// An SM's reads return roughly in order, and its first token rows are requested later than its first weights, because
// their ids have to be read. So only this many stages go ahead of them; a full ring would delay the start by 5 us.
constexpr int SLOW_START = 2;

// Arrivals at a barrier that waits for one warp's copies.
constexpr int COPY_ARRIVALS = BULK ? 1 : 32;

// Without bulk copies, the warp does the same 512 bytes at a time.
template <int MAX_BYTES>
DEV void copy_by_warp(u32 to, const char* from, u32 bytes, u64 policy) {
  const u32 mine = threadIdx.x % 32 * 16;
#pragma unroll
  for (u32 at = 0; at < MAX_BYTES; at += 512)
    copy_16_if(at + 512 <= bytes || at + mine < bytes, to + mine + at, from + mine + at, policy);
}

// Past the edge of the matrix, an earlier piece is repeated: its rows are not stored, or its columns meet zeros.
template <int SPLIT>
DEV void load_weights(LoaderRing& ring, const Gemm& gemm, const Item& item, bool shared) {
  constexpr int COPIES = SPLIT == 4 ? 4 : 2, BYTES = STAGE_WEIGHTS / COPIES, LEVEL_BYTES = 2 * PIECE_BYTES;
  const u64 policy = shared ? policy_evict_normal() : policy_evict_first();
  const u32 panel_bytes = gemm.depth() * LEVEL_BYTES, bytes = stage_bytes(item.width(), SPLIT);
  const int pieces = min(gemm.depth() - item.skipped, item.steps * SPLIT);
  for (u32 slab = item.slab; slab < item.end_slab; slab += tile_slabs(SPLIT)) {
    const char* from = gemm.expert(item.expert) + (u64)(slab / 2) * panel_bytes + slab % 2 * PIECE_BYTES;
    from += (u32)item.skipped * LEVEL_BYTES;
    const u32 next_panel = slab + 2 < item.end_slab ? panel_bytes : 0;
#pragma unroll 1
    for (int left = pieces; left > 0; left -= SPLIT, from += SPLIT * LEVEL_BYTES) {
      ring.acquire(bytes);
      if (ring.index == SLOW_START * Ring::ONE && item.gemm == 0) barrier_wait(Ring::landed(0), 0);
      if constexpr (DENSE) wait_for_previous_kernel();  // as late as possible; a plan has been waited for already
      auto source = [&](int i) {
        return from + (SPLIT == 1 ? i * next_panel : i == 0 || i < left ? i * LEVEL_BYTES : 0u);
      };
      if constexpr (!BULK) {
        warp_arrive(ring.granted());
#pragma unroll
        for (int i = 0; i < COPIES; ++i) copy_by_warp<BYTES>(ring.address() + i * BYTES, source(i), BYTES, policy);
        barrier_arrive_after_copies(ring.full());
      } else if (elect_lane()) {
        barrier_arrive(ring.granted());
        barrier_arrive_expecting(ring.full(), STAGE_WEIGHTS);
#pragma unroll
        for (int i = 0; i < COPIES; ++i) copy_bulk(ring.address() + i * BYTES, source(i), BYTES, ring.full(), policy);
      }
      __syncwarp();
    }
  }
}

DEV void load_weights(LoaderRing& ring, const Gemm& gemm, const Item& item, bool shared) {
  if (item.split == 1) load_weights<1>(ring, gemm, item, shared);
  else if (item.split == 2) load_weights<2>(ring, gemm, item, shared);
  else load_weights<4>(ring, gemm, item, shared);
}

// Eight threads copy 128 bytes of a token. Columns past K become zeros. So do the tokens that fill up the width,
// because zeros draw less power, and power sets the clock.
template <int WIDTH>
DEV void gather(Ring& ring, const Item& item, const Gemm& gemm, const u32 (&rows)[WIDTHS]) {
  const u32 thread = threadIdx.x % GATHER_THREADS, token = thread / 8, split = item.split;
  const u32 swizzled = STAGE_TOKENS + token * 128 + (thread % 8 ^ token) * 16;
  const int last = (item.skipped + item.steps * split - 1) * PIECE_COLUMNS, mine = gemm.k - thread % 8 * 8 * !FP8;
  const int mine_in_last_row = WIDTH - 8 + token < item.count ? mine : 0;
  int stages = item.stages, k = item.skipped * PIECE_COLUMNS;
#pragma unroll 1
  do {
    ring.advance(stage_bytes(WIDTH, split));
    barrier_wait(ring.granted(), ring.parity());
    u32 to = ring.address() + swizzled, parts = split;
#pragma unroll 1
    do {
      const char* x = gemm.x + thread % 8 * 16 + k * (FP8 ? 1u : 2u);
      pin(x);
#pragma unroll
      for (int i = 0; i < WIDTH / 8; ++i) {
        const char* from = row_address(x, rows[i], 16);
        const int columns = i == WIDTH / 8 - 1 ? mine_in_last_row : mine;
        copy_16(to + i * 1024, from, k >= columns);
        if constexpr (!FP8) copy_16(to + i * 1024 + WIDTH * 128, from + 128, k + 64 >= columns);
      }
      k = k == last ? 0 : k + PIECE_COLUMNS;  // each tile starts again at column 0
      to += WIDTH * TOKEN_BYTES;
    } while (WIDTH * 2 <= MAX_SPLIT_TOKENS && --parts);
    barrier_arrive_after_copies(ring.landed());
  } while (--stages);
}

// An item's routes, spread over a warp: token t is in of_lane[t / 32] of lane t % 32. Padding is out of range.
struct Routes {
  u32 of_lane[LANE_ROUTES];

  DEV Routes(const GemmArgs& args, const Item& item) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < LANE_ROUTES; ++i) {
      const int token = i * 32 + lane, slot = item.first + token;
      of_lane[i] = token < item.count ? slot : ~0u;
      if (!DENSE && token < item.count && args.sorted_ids) of_lane[i] = args.sorted_ids[slot];
    }
  }
  // Of token 8 * eighth + offset.
  DEV u32 get(int eighth, int offset) const {
    return __shfl_sync(ALL_LANES, of_lane[eighth / 4], eighth % 4 * 8 + offset);
  }
};

DEV void note_factors(const ItemQueue& queue, const Gemm& gemm, const Item& item) {
  constexpr u32 PANEL_BYTES = PANEL_ROWS * Factors::ROW_BYTES;
  const u32 first = (u32)item.slab / 2 * PANEL_BYTES;
  const u32 bytes = Factors::FIXED_BYTES + ceil_div(item.end_slab, 2) * PANEL_BYTES - first;
  const char* from = gemm.factors(item.expert) + first;
  wait_for_previous_kernel();
  if constexpr (!BULK) {
    copy_by_warp<ITEM_FACTORS>(shared_address(queue.notes().factors), from, bytes, policy_evict_normal());
    barrier_arrive_after_copies(queue.noted());
  } else if (elect_lane()) {
    barrier_arrive_expecting(queue.noted(), bytes);
    copy_bulk(shared_address(queue.notes().factors), from, bytes, queue.noted(), policy_evict_normal());
  }
  __syncwarp();
}

DEV void note_routes(const ItemQueue& queue, const Routes& routes) {
#pragma unroll
  for (int i = 0; i < LANE_ROUTES; ++i) queue.notes().routes[i * 32 + lane_index()] = routes.of_lane[i];
  warp_arrive(queue.noted());
}

DEV void note_token_scales(const ItemQueue& queue, const Gemm& gemm, const Item& item, const Routes& x_rows) {
#pragma unroll
  for (int i = 0; i < LANE_ROUTES; ++i) {
    const int token = i * 32 + lane_index();
    const char* from = row_address(gemm.x + row_scale_offset(gemm.k), x_rows.of_lane[i], 16);
    copy_16(queue.notes().token_scale(token), from, token >= item.count || item.quantizes());
  }
  barrier_arrive_after_copies(queue.noted());
}

DEV void gather_tokens(const GemmArgs& args, bool first_warp) {
  Ring ring;
  for (ItemQueue queue;;) {
    const Item item = queue.front();
    if (!item.count) return wait_for_copies();
    const Gemm& gemm = args.gemms[item.gemm];
    Routes x_rows(args, item);
    if (first_warp) note_routes(queue, x_rows);
    else note_factors(queue, gemm, item);
    const ItemQueue noting = queue;
    queue.pop();
    // A route that is out of range reads row 0, and its results are not stored.
#pragma unroll
    for (u32& row : x_rows.of_lane)
      row = row < args.routes ? (DENSE ? row : row / gemm.top_k) * (gemm.x_stride / 16) : 0;
    u32 rows[WIDTHS];  // offsets in units of 16 bytes, which is why x may span at most 64 GiB
#pragma unroll
    for (int i = 0; i < WIDTHS; ++i) rows[i] = x_rows.get(i, threadIdx.x % GATHER_THREADS / 8);
    if (item.gemm == 1 && !item.quantizes())
      wait_for_progress(args, item, args.gemms[0].quarter_slabs() + FP8 * item.count);
    if (FP8 && !first_warp) note_token_scales(noting, gemm, item, x_rows);
    if (!item.quantizes()) with_width(item.width(), [&]<int WIDTH>() { gather<WIDTH>(ring, item, gemm, rows); });
  }
}

// The gathered bytes are written through the generic proxy and wgmma reads through the async one, so a proxy fence
// has to come between. It drains the issuing warp's memory operations, which a warp with nothing else to do can afford.
DEV void relay_tokens() {
  Ring ring;
  for (ItemQueue queue;;) {
    const Item item = queue.front();
    if (!item.count) return;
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
  if (row < rows && (u64)rows * gemm.k * 2 <= MAX_BYTES)
    prefetch_bulk(row_address(gemm.x, row, gemm.x_stride), gemm.k * 2);
  __syncwarp();
}
