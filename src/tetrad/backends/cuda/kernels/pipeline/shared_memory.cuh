// The GEMM block's shared memory: a ring of stages, and in the last few KiB two work items and the barriers.
#pragma once
#include "pipeline/work.cuh"
#include "ptx/barriers.cuh"
#include "ptx/copies.cuh"
#include "ptx/global.cuh"
#include "ptx/threads.cuh"

constexpr int CONSUMER_THREADS = 256, TOKEN_LOADER_THREADS = 64;
constexpr int BARRIER_SETS = 16;  // for stages: more than the ring ever holds
constexpr int ITEM_SLOTS = 2;     // items that a block may hold: more would prefetch further, and balance worse

constexpr int ITEM_ROW_SCALE_BYTES = 2048;  // which limits the tiles in an item
constexpr int LANE_ROUTES = ceil_div(MAX_WIDTH, 32);
constexpr int TOKEN_SCALE_BYTES = Input::CONVERTED ? 16 : 0;  // the least that a copy moves

// What the consumers need to store an item's results. The token loaders fetch it ahead of them: a consumer's own read
// of global memory would queue behind a full ring of weights, which takes longer than a tile of short K.
struct EpilogueData {
  u32 routes[32 * LANE_ROUTES];  // padding is out of range
  char scales[ITEM_ROW_SCALE_BYTES + 32 * LANE_ROUTES * TOKEN_SCALE_BYTES];  // the rows', and then any tokens'

  DEV u32 token_scale(int token) const {
    return shared_address(scales) + ITEM_ROW_SCALE_BYTES + token * TOKEN_SCALE_BYTES;
  }
  // Where row 0 of the matrix would have its own. They start with the item's first panel.
  template <class Format> DEV u32 row_scales(const WorkItem& item) const {
    return shared_address(scales) - (u32)item.first_slab / 2 * PANEL_ROWS * Format::ROW_SCALE_BYTES;
  }
};

// block.cuh says who arrives at each barrier, and who waits for it.
struct StageBarriers { u64 granted, landed, full, empty; };

constexpr int SWIZZLE_BYTES = 1024;  // wgmma's swizzle repeats after 8 lines, and must start on such a boundary
constexpr int ITEM_AND_BARRIER_BYTES = 768;
constexpr int RING_BYTES =
    (SHARED_BYTES - ITEM_SLOTS * sizeof(EpilogueData) - ITEM_AND_BARRIER_BYTES) / SWIZZLE_BYTES * SWIZZLE_BYTES;

struct SharedMemory {
  char ring[RING_BYTES];
  EpilogueData epilogue_data[ITEM_SLOTS];
  WorkItem items[ITEM_SLOTS];
  StageBarriers stages[BARRIER_SETS];
  u64 listed[ITEM_SLOTS], fetched[ITEM_SLOTS], retired[ITEM_SLOTS];
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

DEV SharedMemory& shared_memory() { return *(SharedMemory*)dynamic_shared(); }

// Here and elsewhere, a __syncwarp() follows what only some lanes do. Without it ptxas takes the enclosing loop for
// divergent, and computes addresses and wgmma descriptors per thread: a quarter more instructions in the main loop.
DEV void warp_arrive(u64& barrier, bool wanted = true) {
  __syncwarp();
  if (elect_lane() & wanted) barrier_arrive(barrier);
  __syncwarp();
}

// A warp's position in the block's queue of items. The scheduler pushes, and every other warp pops.
struct ItemQueue {
  u32 index = 0;

  DEV WorkItem front() const {
    barrier_wait(shared_memory().listed[index % ITEM_SLOTS], index / ITEM_SLOTS % 2);
    return front_again();
  }
  DEV WorkItem front_again() const { return shared_memory().items[index % ITEM_SLOTS]; }
  DEV EpilogueData& epilogue_data() const { return shared_memory().epilogue_data[index % ITEM_SLOTS]; }
  DEV u64& fetched() const { return shared_memory().fetched[index % ITEM_SLOTS]; }
  DEV void wait_for_epilogue_data() const { barrier_wait(fetched(), index / ITEM_SLOTS % 2); }
  DEV void pop() { warp_arrive(shared_memory().retired[index++ % ITEM_SLOTS]); }

  DEV void wait_for_room() const {
    barrier_wait(shared_memory().retired[index % ITEM_SLOTS], ~(index / ITEM_SLOTS) % 2);
  }
  DEV void push(const WorkItem& item) {
    if (lane_index() == 0) shared_memory().items[index % ITEM_SLOTS] = item;
    warp_arrive(shared_memory().listed[index++ % ITEM_SLOTS]);
  }
};
