// Filling the ring: weights by bulk copies, token rows by a gather.
#pragma once
#include "pipeline.cuh"

// Lanes 0 to 3 copy a piece each. Past the edge of the matrix they repeat the last one: its rows are not stored,
// or its columns meet zeros.
DEV void load_weights(LoaderRing& ring, const Gemm& gemm, const Chunk& chunk, int first_slab, int split, int steps) {
  const int lane = lane_index(), depth = gemm.depth(), slabs = 4 >> split / 2;
  const int slab = min(first_slab + (lane & slabs - 1), 2 * gemm.panels() - 1), part = lane * split / 4;
  const char* from = gemm.expert(chunk.expert) + ((u64)(slab / 2) * depth * 2 + slab % 2) * PIECE_BYTES;
  const u64 policy = chunk.shared ? policy_evict_normal() : policy_evict_first();
  for (int step = 0; step < steps; ++step) {
    ring.acquire(stage_bytes(ceil_div(chunk.count, 8) * 8, split));
    if (lane == 0) barrier_arrive_expecting(ring.full(), STAGE_WEIGHTS);
    if (lane < 4)
      copy_bulk(ring.address() + lane * PIECE_BYTES, from + (u64)min(step * split + part, depth - 1) * 2 * PIECE_BYTES,
                PIECE_BYTES, ring.full(), policy);
    __syncwarp();
  }
}

// Eight threads copy 64 columns of a token. Padding tokens and columns past K become zeros.
DEV void gather_tokens(const GemmArgs& args) {
  const int thread = threadIdx.x % GATHER_THREADS, token = thread / 8, column = thread % 8 * 8;
  const u32 swizzled = STAGE_WEIGHTS + token * 128 + (thread % 8 ^ token) * 16;
  LoaderRing ring;
  for (TileQueue queue;;) {
    const Tile& tile = queue.front();
    const int width = uniform(tile.width);
    if (!width) return wait_for_copies();
    const int which = uniform(tile.gemm), split = uniform(tile.split), steps = uniform(tile.steps);
    const Gemm& gemm = args.gemms[which];
    int rows[WIDTHS];
#pragma unroll
    for (int i = 0; i < WIDTHS; ++i) rows[i] = tile.from[i * 8 + token];
    const int* finished = &args.plan->chunks()[tile.chunk].finished;
    queue.pop();

    // These rows come from tiles earlier in the queue, so blocks that are already running hold all of them.
    if (which == 1)
      while (__any_sync(ALL_LANES, load_acquire(finished) < args.gemms[0].panels() * 2 * 4)) {}

    for (int step = 0, k = column; step < steps; ++step) {
      ring.acquire(stage_bytes(width, split));
      u32 to = ring.address() + swizzled;
#pragma unroll 1
      for (int part = 0; part < split; ++part, k += PIECE_COLUMNS, to += 2 * width * 128) {
        const char* x = gemm.x + k * 2;
#pragma unroll
        for (int i = 0; i < WIDTHS; ++i) {
          if (i * 8 == width) break;
          const char* from = x + (u64)(u32)rows[i] * gemm.x_stride;
          copy_16(to + i * 1024, from, rows[i] < 0 || k >= gemm.k);
          copy_16(to + i * 1024 + width * 128, from + 128, rows[i] < 0 || k + 64 >= gemm.k);
        }
      }
      barrier_arrive_after_copies(ring.landed());
    }
  }
}

// The gathered bytes are written through the generic proxy and wgmma reads through the async one, so a proxy fence
// has to come between. It drains the issuing warp's memory operations, which a warp with nothing else to do can afford.
DEV void relay_tokens() {
  Ring ring;
  for (TileQueue queue;;) {
    const Tile& tile = queue.front();
    if (!uniform(tile.width)) return;
    const int steps = uniform(tile.steps);
    queue.pop();
    for (int step = 0; step < steps; ++step) {
      ++ring.index;
      barrier_wait(ring.landed(), ring.parity());
      fence_async_proxy();
      warp_arrive(ring.full());
    }
  }
}
