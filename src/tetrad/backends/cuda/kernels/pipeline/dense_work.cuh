// A dense GEMM's arguments, which say how its work is cut. tiling.py chooses them.
//
// Tokens are cut into chunks of equal width. Tiles are numbered along the rows of one chunk, then of the next.
// With enough of them, blocks take turns at whole tiles. Otherwise K is cut too, as in stream-K: the tiles' stages are
// laid end to end, `period` apart, and each block takes the next `share`.
#pragma once
#include "pipeline/work.cuh"

struct DenseArgs {
  GemmArgs common;  // of one GEMM, with no plan and no sorted ids
  const void* bias;
  float4* partials;
  int bias_is_fp32;  // or else it is of Element
  u32 width;         // of a chunk
  u32 split_k;
  u32 tile_stages;
  u32 chunk_tiles, tiles;
  u32 share;  // stages per block; 0: whole tiles
  u32 period, cluster;

  DEV const Gemm& gemm() const { return common.gemms[0]; }
  DEV int tokens() const { return common.routes; }

  // Of four rows.
  DEV float4 bias_from(int first) const {
    auto of = [&](int row) {
      if (!bias || row >= gemm().n) return 0.f;
      return bias_is_fp32 ? ((const float*)bias)[row] : widen<Element>(((const u16*)bias)[row], 0);
    };
    return {of(first), of(first + 1), of(first + 2), of(first + 3)};
  }
};
