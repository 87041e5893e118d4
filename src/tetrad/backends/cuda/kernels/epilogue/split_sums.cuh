// Adding up a tile whose K was split between a block's consumers.
#pragma once
#include "mainloop/operands.cuh"

// In consumer 0 and in a fixed order, through the token bytes of the tile's last stage.
// A tile that is split in four has one slab, and its sum ends up in both accumulators.
DEV void add_split_tile(Accumulators& acc, const Ring& ring, int warpgroup, int split_k, int width) {
  constexpr int EIGHTS = MAX_SPLIT_TOKENS / 2 / 8;
  float4* parts = (float4*)(shared_memory().ring + ring.begin + STAGE_TOKENS_START) + threadIdx.x % 128;
  sync_threads_named<CONSUMER_THREADS>();
  if (warpgroup == 1) {
#pragma unroll
    for (int i = 0; i < EIGHTS * 2; ++i) {
      if (i * 4 == width) break;
      const float* mine = acc[i % 2] + i / 2 * 4;
      parts[i * 128] = {mine[0], mine[1], mine[2], mine[3]};
    }
  }
  sync_threads_named<CONSUMER_THREADS>();
  if (warpgroup == 1) return;
#pragma unroll
  for (int j = 0; j < EIGHTS; ++j) {
    if (j * 8 == width) break;
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      const float4 theirs = parts[(j * 2 + slab) * 128];
      float* mine = acc[slab] + j * 4;
      mine[0] += theirs.x, mine[1] += theirs.y, mine[2] += theirs.z, mine[3] += theirs.w;
    }
    if (j < EIGHTS / 2 && split_k == 4) {
#pragma unroll
      for (int i = j * 4; i < j * 4 + 4; ++i) acc[0][i] = acc[1][i] = acc[0][i] + acc[1][i];
    }
  }
}
