// The main loop for more than 8 tokens on chips without wgmma. Each decoded fragment meets all the tokens.
// It goes through a stage by the tokens' lines: two with 16 bits, and one with FP8. A line is four steps of mma.sync.
#pragma once
#include "mainloop/mma_narrow.cuh"

// One slab's weights for a line: half a subtile, or with FP8 all of it.
template <class Decoder>
struct LineOfWeights {
  static constexpr bool WHOLE_SUBTILE = Decoder::STEPS == 4;
  Decoder decoder;
  typename Decoder::Codes codes[WHOLE_SUBTILE ? 2 : 1];

  DEV void load(u32 subtile, const SubtileOffsets& mine, int line) {
    if constexpr (WHOLE_SUBTILE) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        decoder.load_scales(subtile, mine, i);
        codes[i] = Decoder::load_codes(subtile, mine, i);
      }
    } else {
      decoder.load_scales_of_half(subtile, mine, line);
      codes[0] = Decoder::load_codes(subtile, mine, line);
    }
  }

  DEV void decode(int step, u32 (&a)[4]) {
    if constexpr (WHOLE_SUBTILE) decoder.decode(codes, step, a);
    else decoder.decode_step(codes[0], step, a);
  }
};

// Two steps at a time. `tokens` is where each slab's tokens lie, in bytes from `line`.
template <int WIDTH, class Decoder>
DEV void multiply_line_by_pairs(Accumulators& acc, LineOfWeights<Decoder> (&slabs)[2], u32 line,
                                const u32 (&tokens)[2]) {
#pragma unroll
  for (int step = 0; step < 4; step += 2) {
    u32 a[4][4];  // [step * 2 + slab]
#pragma unroll
    for (int i = 0; i < 4; ++i) slabs[i % 2].decode(step + i / 2, a[i]);
    const u32 at = line + (swizzled_token_offset() ^ step * 32);
#pragma unroll
    for (int j = 0; j < WIDTH / 8; ++j) {
      uint4 of_slab[2];
      of_slab[0] = of_slab[1] = load_matrices(at + tokens[0] + j * 8 * LINE_BYTES);
      if constexpr (MAY_SPLIT_IN_FOUR<WIDTH>) of_slab[1] = load_matrices(at + tokens[1] + j * 8 * LINE_BYTES);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4& b = of_slab[i % 2];
        mma<typename Decoder::Operand>(acc[i % 2] + j * 4, a[i], word(b, i / 2 * 2), word(b, i / 2 * 2 + 1));
      }
    }
  }
}

// ptxas loads all the tokens that it can before it multiplies any. So where the accumulators leave few registers, a
// load brings one step of 16 tokens, and a __syncwarp keeps later loads back.
template <int WIDTH, class Decoder>
DEV void multiply_line_by_steps(Accumulators& acc, LineOfWeights<Decoder> (&slabs)[2], u32 line) {
  static_assert(!MAY_SPLIT_IN_FOUR<WIDTH>);
  constexpr int EIGHTS = WIDTH / 8, EIGHTS_AT_ONCE = WIDTH > 80 ? 4 : EIGHTS;
  const u32 lane = lane_index(), token = lane % 8 + lane / 16 * 8;
  const u32 swizzled = token * LINE_BYTES + (lane / 8 % 2 ^ lane % 8) * 16;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    u32 a[2][4];  // [slab]
    slabs[0].decode(step, a[0]);
    slabs[1].decode(step, a[1]);
    uint4 b;
#pragma unroll
    for (int j = 0; j < EIGHTS; ++j) {
      const u32 at = line + (swizzled ^ step * 32) + j * 8 * LINE_BYTES;
      if (j % 2 == 0) b = j + 1 < EIGHTS ? load_matrices(at) : load_two_matrices(at);
#pragma unroll
      for (int slab = 0; slab < 2; ++slab)
        mma<typename Decoder::Operand>(acc[slab] + j * 4, a[slab], word(b, j % 2 * 2), word(b, j % 2 * 2 + 1));
      if ((j + 1) % EIGHTS_AT_ONCE == 0 || j + 1 == EIGHTS) __syncwarp();
    }
  }
}

template <class Decoder, int WIDTH, class StoreTile>
DEV void multiply_mma_wide(Accumulators& acc, Ring& ring, int warpgroup, int split_k, int tile_stages, int stages,
                           StoreTile store_tile) {
  const Operands<Decoder, WIDTH> mine(warpgroup, split_k);

  clear<WIDTH>(acc);
  int done = 0;  // stages of this tile
#pragma unroll 1
  do {
    ring.advance(stage_bytes(WIDTH, split_k));
    barrier_wait(ring.full(), ring.parity());
#pragma unroll(WIDTH <= ROOMY_WIDTH ? 2 : 1)
    for (int line = 0; line < TOKEN_BYTES / LINE_BYTES; ++line) {
      LineOfWeights<Decoder> slabs[2];
#pragma unroll
      for (int slab = 0; slab < 2; ++slab)
        slabs[slab].load(ring.address() + slab * SUBTILE_BYTES<typename Decoder::Format>, mine.weights, line);
      const u32 at = ring.address() + line * WIDTH * LINE_BYTES;
      if constexpr (WIDTH <= ROOMY_WIDTH) multiply_line_by_pairs<WIDTH>(acc, slabs, at, mine.tokens);
      else multiply_line_by_steps<WIDTH>(acc, slabs, at + mine.tokens[0]);
    }
    ++done, --stages;
    warp_arrive(ring.empty(), stages > 0);
    if (WIDTH <= STREAMED_WIDTH<Decoder> && done == tile_stages && stages > 0)
      store_tile(), clear<WIDTH>(acc), done = 0;
  } while (stages > 0);
}
