// What the main loops share: a consumer's accumulators, and where it finds its operands in a stage.
#pragma once
#include "pipeline/ring.cuh"
#include "ptx/mma.cuh"

// [slab][8 tokens * 4 + row parity * 2 + token parity]. A tile of any width uses the front of the same registers.
using Accumulators = float[2][MAX_WIDTH / 2];

constexpr int ROOMY_WIDTH = WGMMA ? 128 : 32;  // up to here, the accumulators leave registers to spare

template <int WIDTH>
DEV void clear(Accumulators& acc) {
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) acc[i % 2][i / 2] = 0;
}

// Lets the code before this use the registers of the tokens from FIRST on. ptxas cannot see that they hold nothing.
template <int FIRST>
DEV void forget(Accumulators& acc) {
#pragma unroll
  for (int i = FIRST; i < MAX_WIDTH; ++i) acc[i % 2][i / 2] = 0;
}

// Up to this width, leaving the main loop costs as much as a tile of short K. So it runs on through several tiles.
template <class Decoder>
constexpr int STREAMED_WIDTH = !WGMMA || Decoder::NEEDS_MANY_REGISTERS ? 32 : 64;

// Only a tile that is split in four gives a consumer's two slabs different tokens.
template <int WIDTH> constexpr bool MAY_SPLIT_IN_FOUR = WIDTH * 4 <= MAX_SPLIT_TOKENS;

// A thread's operands, in bytes from the start of a stage.
template <class Decoder, int WIDTH>
struct Operands {
  SubtileOffsets weights;  // of its first slab
  u32 tokens[2];           // [slab]

  DEV Operands(u32 warpgroup, u32 split_k) {
    pin(split_k);  // or this is computed for every width ahead of the loop over tiles, and spills
    weights = Decoder::offsets(warpgroup * 2 * SUBTILE_BYTES<typename Decoder::Format>);
#pragma unroll
    for (u32 slab = 0; slab < 2; ++slab) {
      const u32 k_tile = (warpgroup * 2 + (MAY_SPLIT_IN_FOUR<WIDTH> ? slab : 0)) * split_k / 4;
      tokens[slab] = STAGE_TOKENS_START + k_tile * WIDTH * TOKEN_BYTES;
    }
  }
};
