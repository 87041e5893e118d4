// What the roles of the GEMM kernel share: its arguments, its shared memory, and the two queues in it.
#pragma once
#include "activations.cuh"
#include "decode.cuh"
#include "plan.cuh"

struct Gemm {
  const char* x;
  const char* weights;
  char* out;
  u64 expert_bytes;
  u32 x_stride, out_stride;  // bytes
  int n, k;
  u32 top_k;        // route r reads row r / top_k of x, and writes row r of out
  u32 bias_offset;  // bytes from an expert's factors to its bias; 0: it has none

  DEV int panels() const { return ceil_div(n, PANEL_ROWS); }
  DEV int depth() const { return ceil_div(k, PIECE_COLUMNS); }
  DEV int quarter_slabs() const { return panels() * 2 * 4; }  // a chunk's `finished`, once every warp has stored
  DEV const char* expert(int index) const { return weights + index * expert_bytes; }
  DEV const char* factors(int index) const { return expert(index) + (u64)panels() * depth() * 2 * PIECE_BYTES; }
};

struct GemmArgs {
  Gemm gemms[2];  // a layer's second GEMM reads what its first wrote
  Plan* plan;
  const int* sorted_ids;  // the route in each slot; null: the slot's own number
  int routes;
  int may_split;
  Constants constants;
};

DEV int tile_slabs(int split) { return 4 >> split / 2; }

// A unit of work: one chunk times a few adjacent tiles. A tile is 4 / split slabs. A stage always holds four pieces,
// one per accumulator of the two consumers: four slabs at one depth, two slabs at two depths, or one slab at four.
// So one main loop serves every split.
struct __align__(16) Item {
  int count;  // tokens; 0 ends the kernel
  int first;  // slot
  int chunk, expert, gemm;
  int split;
  int steps;           // stages per tile
  int slab, end_slab;  // of all its tiles
  int stages;          // of all its tiles
  int skipped;         // pieces of K before its own; only an item of one tile has any

  DEV int width() const { return (count + 7) & ~7; }
  // With FP8, an item without stages quantizes `steps` tokens of the intermediate, after the first `skipped`.
  DEV bool quantizes() const { return FP8 && !stages; }
};

constexpr int STAGE_WEIGHTS = 4 * PIECE_BYTES;
constexpr int STAGE_TOKENS = (STAGE_WEIGHTS + 1023) / 1024 * 1024;  // where they start, aligned for the swizzle
constexpr int STAGES = 16;     // sets of barriers, more than the ring ever holds stages
constexpr int ITEM_SLOTS = 2;  // items a block may hold: more would prefetch further, and balance worse
constexpr int GATHER_THREADS = 64, CONSUMER_THREADS = 256;

struct StageBarriers { u64 granted, landed, full, empty; };

constexpr int ITEM_FACTORS = 2048;  // bytes, which limits the tiles in an item
constexpr int LANE_ROUTES = (MAX_WIDTH + 31) / 32;

// What the consumers need to store an item's results. The gatherers fetch it ahead of them: a consumer's own read of
// global memory would queue behind a full ring of weights, which takes longer than a tile of short K.
struct Notes {
  u32 routes[32 * LANE_ROUTES];  // padding is out of range
  char factors[ITEM_FACTORS + FP8 * 32 * LANE_ROUTES * 16];  // with FP8, then the tokens' scales

  DEV u32 token_scale(int token) const { return shared_address(factors) + ITEM_FACTORS + token * 16; }
  DEV u32 factors_of_row_0(const Item& item) const {
    return shared_address(factors) - (u32)item.slab / 2 * PANEL_ROWS * Factors::ROW_BYTES;
  }
};

// What the notes, and 768 bytes of items and barriers, leave.
constexpr int RING_BYTES = (SHARED_BYTES - ITEM_SLOTS * sizeof(Notes) - 768) / 1024 * 1024;

struct Shared {
  char ring[RING_BYTES];
  Notes notes[ITEM_SLOTS];
  Item items[ITEM_SLOTS];
  StageBarriers stages[STAGES];
  u64 listed[ITEM_SLOTS], noted[ITEM_SLOTS], retired[ITEM_SLOTS];
};

DEV Shared& shared_memory() { return *(Shared*)dynamic_shared(); }

// Lane 0's value. The compiler then knows that all lanes agree, and can keep it in a uniform register.
DEV int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// Here and elsewhere, a __syncwarp() follows what only some lanes do. Without it ptxas takes the enclosing loop for
// divergent, and computes addresses and wgmma descriptors per thread: a quarter more instructions in the main loop.
DEV void warp_arrive(u64& barrier, bool wanted = true) {
  __syncwarp();
  if (elect_lane() & wanted) barrier_arrive(barrier);
  __syncwarp();
}

// Calls body.operator()<width>(), found by bisection. The narrowest tiles are the shortest, so they go first.
template <int LOW = 1, int HIGH = WIDTHS, class Body>
DEV void with_width(int width, Body body) {
  constexpr int MIDDLE = LOW <= 2 ? LOW : (LOW + HIGH) / 2;
  if constexpr (LOW == HIGH) body.template operator()<LOW * 8>();
  else if (width <= MIDDLE * 8) with_width<LOW, MIDDLE>(width, body);
  else with_width<MIDDLE + 1, HIGH>(width, body);
}

// Called by a whole warp. The progress comes from items earlier in the queue, which running blocks hold.
DEV void wait_for_progress(const GemmArgs& args, const Item& item, int wanted) {
  const int* finished = &args.plan->chunks()[item.chunk].finished;
  while (__any_sync(ALL_LANES, load_acquire(finished) < wanted)) {}
}

// A warp's position in the queue of items.
struct ItemQueue {
  u32 index = 0;

  DEV Item front() const {
    barrier_wait(shared_memory().listed[index % ITEM_SLOTS], index / ITEM_SLOTS % 2);
    return shared_memory().items[index % ITEM_SLOTS];
  }
  DEV Notes& notes() const { return shared_memory().notes[index % ITEM_SLOTS]; }
  DEV u64& noted() const { return shared_memory().noted[index % ITEM_SLOTS]; }
  DEV void wait_for_notes() const { barrier_wait(noted(), index / ITEM_SLOTS % 2); }
  DEV void pop() { warp_arrive(shared_memory().retired[index++ % ITEM_SLOTS]); }

  DEV void wait_for_room() const {
    barrier_wait(shared_memory().retired[index % ITEM_SLOTS], ~(index / ITEM_SLOTS) % 2);
  }
  DEV void push(const Item& item) {
    if (lane_index() == 0) shared_memory().items[index % ITEM_SLOTS] = item;
    warp_arrive(shared_memory().listed[index++ % ITEM_SLOTS]);
  }
};

// A stage is four pieces, then `split` times 128 columns as blocks of [width tokens][128 bytes] in wgmma's swizzle.
// Adding up a split tile takes 512 bytes per token there.
constexpr int TOKEN_BYTES = FP8 ? PIECE_COLUMNS : 2 * PIECE_COLUMNS;

DEV u32 stage_bytes(int width, int split) {
  return STAGE_TOKENS + width * (FP8 && split > 1 ? 4 : split) * TOKEN_BYTES;
}

// A warp's position in the ring. Stages take only the bytes they need, so Hopper's holds 4 of the widest or 11 of
// the narrowest: tiles that are bound by memory get the deepest prefetch. Every warp computes the same positions.
struct Ring {
  static constexpr u32 ONE = sizeof(StageBarriers);
  u32 index = -ONE;  // the stage's number, times ONE
  u32 begin = 0, end = 0;

  DEV void count_stage() { index += ONE; }
  DEV void advance(u32 bytes) {
    begin = end + bytes > RING_BYTES ? 0 : end;
    end = begin + bytes;
    count_stage();
  }
  DEV static StageBarriers& barriers(u32 index) {
    return *(StageBarriers*)((char*)shared_memory().stages + index % (STAGES * ONE));
  }
  DEV static u32 parity(u32 index) { return index / (STAGES * ONE) % 2; }

  DEV u32 address() const { return shared_address(shared_memory().ring) + begin; }
  DEV u64& granted() const { return barriers(index).granted; }
  DEV static u64& landed(u32 index) { return WGMMA ? barriers(index).landed : barriers(index).full; }
  DEV u64& landed() const { return landed(index); }
  DEV u64& full() const { return barriers(index).full; }
  DEV u64& empty() const { return barriers(index).empty; }
  DEV u32 parity() const { return parity(index); }
};

// The weight loader's position. It also knows which stages may still be in use.
struct LoaderRing : Ring {
  u32 oldest = 0;  // the index of the first stage that is not known to be released
  u32 lap = 0;     // RING_BYTES times the laps done; positions count on across laps
  u32 kept = 0;    // lane i keeps the position of stage i (mod 32)
  const u32 lane = lane_index();

  // Moves to the next stage, and waits until the consumers have released whatever it overlaps.
  DEV void acquire(u32 bytes) {
    if (end + bytes > RING_BYTES) lap += RING_BYTES;
    advance(bytes);
    if (lane == index / ONE % 32) kept = lap + begin;
    for (; lap + end - __shfl_sync(ALL_LANES, kept, oldest / ONE) > RING_BYTES; oldest += ONE)
      barrier_wait(barriers(oldest).empty, parity(oldest));
  }
};

static_assert(RING_BYTES / STAGE_WEIGHTS < STAGES, "a stage's barriers must be free once its bytes are");
static_assert(3 * (STAGE_TOKENS + MAX_SPLIT_TOKENS * PIECE_COLUMNS * 2) <= RING_BYTES,
              "wherever a stage lies, the next must fit beside it: multiply_mma holds both");
