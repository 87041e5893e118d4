// Filling the ring: weights by bulk copies, token rows by a gather.
#pragma once
#include "pipeline.cuh"

// Past the edge of the matrix, the last piece is repeated: its rows are not stored, or its columns meet zeros.
DEV void load_weights(LoaderRing& ring, const Gemm& gemm, const Item& item, bool shared) {
  const u64 policy = shared ? policy_evict_normal() : policy_evict_first();
  const u32 depth = gemm.depth(), last_slab = 2 * gemm.panels() - 1, bytes = stage_bytes(item.width(), item.split);
  const char* expert = gemm.expert(item.expert);
  for (u32 slab = item.slab; slab < item.end_slab; slab += item.tile_slabs()) {
    const char* from[4];
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 own = min(slab + (i & item.tile_slabs() - 1), last_slab);
      from[i] = expert + (u64)(own / 2 * depth * 2 + own % 2) * PIECE_BYTES;
    }
    for (u32 level = 0; level < depth; level += item.split) {
      ring.acquire(bytes);
      if (elect_lane()) {
        barrier_arrive_expecting(ring.full(), STAGE_WEIGHTS);
#pragma unroll
        for (u32 i = 0; i < 4; ++i)
          copy_bulk(ring.address() + i * PIECE_BYTES, from[i] + min(level + i * item.split / 4, depth - 1) * 2 * PIECE_BYTES,
                    PIECE_BYTES, ring.full(), policy);
      }
      __syncwarp();
    }
  }
}

// Eight threads copy 64 columns of a token. Padding tokens and columns past K become zeros.
template <int SPLIT>
DEV void gather(LoaderRing& ring, const Gemm& gemm, const Item& item, const u32* x_rows) {
  const u32 thread = threadIdx.x % GATHER_THREADS, token = thread / 8, first_column = thread % 8 * 8;
  const u32 swizzled = STAGE_WEIGHTS + token * 128 + (thread % 8 ^ token) * 16;
  const u32 width = item.width(), stride = gemm.x_stride, columns = gemm.k;
#pragma unroll 1
  for (u32 stage = 0, k = 0; stage < item.stages; ++stage) {
    const char* x = gemm.x + (k + first_column) * 2;
    u32 dead[2 * SPLIT];  // for each 64 columns, the first row number that gives zeros
#pragma unroll
    for (int i = 0; i < 2 * SPLIT; ++i) pin(dead[i] = k + first_column + i * 64 < columns ? NO_ROW : 0);
    k = k + SPLIT * PIECE_COLUMNS < columns ? k + SPLIT * PIECE_COLUMNS : 0;

    ring.acquire(stage_bytes(width, SPLIT));
    auto copy_rows = [&]<int COUNT>(u32 first) {
      u32 rows[COUNT];
#pragma unroll
      for (int j = 0; j < COUNT; ++j) rows[j] = x_rows[first + j * 8 + token];
#pragma unroll
      for (int j = 0; j < COUNT; ++j) {
#pragma unroll
        for (int i = 0; i < 2 * SPLIT; ++i)
          copy_16(ring.address() + swizzled + (i * width + first + j * 8) * 128, row_address(x, rows[j], stride) + i * 128,
                  rows[j] >= dead[i]);
      }
    };
    u32 first = 0;
#pragma unroll 1
    for (; SPLIT == 1 && first + 32 <= width; first += 32) copy_rows.template operator()<4>(first);
#pragma unroll 1
    for (; first < width; first += 8) copy_rows.template operator()<1>(first);
    barrier_arrive_after_copies(ring.landed());
  }
}

DEV void gather_tokens(const GemmArgs& args) {
  u32* x_rows = shared_memory().x_rows[threadIdx.x % GATHER_THREADS / 32];
  LoaderRing ring;
  for (ItemQueue queue;;) {
    const Item item = queue.front();
    if (!item.count) return wait_for_copies();
    queue.pop();
    const Gemm& gemm = args.gemms[item.gemm];
    const Routes routes(args, item);
#pragma unroll
    for (int i = 0; i < MAX_WIDTH / 32; ++i)
      x_rows[i * 32 + lane_index()] = routes.of_lane[i] < args.routes ? routes.of_lane[i] / gemm.top_k : NO_ROW;
    __syncwarp();
    // These rows come from items earlier in the queue, so blocks that are already running hold all of them.
    if (item.gemm == 1) {
      const int* finished = &args.plan->chunks()[item.chunk].finished;
      while (__any_sync(ALL_LANES, load_acquire(finished) < args.gemms[0].panels() * 2 * 4)) {}
    }
    if (item.split == 1) gather<1>(ring, gemm, item, x_rows);
    else if (item.split == 2) gather<2>(ring, gemm, item, x_rows);
    else gather<4>(ring, gemm, item, x_rows);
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
      ++ring.index;
      barrier_wait(ring.landed(), ring.parity());
      fence_async_proxy();
      warp_arrive(ring.full());
    }
  }
}
