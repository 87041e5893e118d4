// The main loop on mma.sync for 8 tokens, which it takes from registers too. A stage has two halves of 64 columns.
#pragma once
#include "mainloop/operands.cuh"

// What a lane gives to load_matrices, for 32 columns of 8 tokens. XOR with 64 moves on to the next 32.
DEV u32 swizzled_token_offset() {
  const u32 token = threadIdx.x % 8;
  return token * LINE_BYTES + (threadIdx.x % 32 / 8 ^ token) * 16;
}

// Each half of a stage is read from shared memory while the half before it is decoded and multiplied.
template <class Decoder, bool SPLIT_IN_FOUR, class StoreTile>
DEV void multiply_mma_narrow(Accumulators& acc, Ring& ring, int warpgroup, int split_k, int tile_stages, int stages,
                             StoreTile store_tile) {
  constexpr int WIDTH = 8;
  const Operands<Decoder, WIDTH> mine(warpgroup, split_k);
  const u32 swizzled = swizzled_token_offset();
  struct Held { typename Decoder::Codes codes; uint4 tokens[2]; Decoder decoder; };  // tokens by 32 columns
  Held held[2][2];                                                                   // [half][slab]

  auto read = [&](int half) {
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      const u32 of_slab = ring.address() + slab * SUBTILE_BYTES<typename Decoder::Format>;
      const u32 tokens = ring.address() + mine.tokens[slab] + half * WIDTH * LINE_BYTES;
      held[half][slab].codes = Decoder::load_codes(of_slab, mine.weights, half);
      held[half][slab].decoder.load_scales_of_half(of_slab, mine.weights, half);
#pragma unroll
      for (int i = 0; i < (SPLIT_IN_FOUR || slab == 0 ? 2 : 0); ++i)
        held[half][slab].tokens[i] = load_matrices(tokens + (swizzled ^ i * 64));
    }
  };
  auto multiply_half = [&](int half) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int step = i / 2, slab = i % 2;
      const uint4& tokens = held[half][SPLIT_IN_FOUR ? slab : 0].tokens[step / 2];
      u32 a[4];
      held[half][slab].decoder.decode_step(held[half][slab].codes, step, a);
      mma<typename Decoder::Operand>(acc[slab], a, word(tokens, step % 2 * 2), word(tokens, step % 2 * 2 + 1));
    }
  };

  clear<WIDTH>(acc);
  ring.advance(stage_bytes(WIDTH, split_k));
  barrier_wait(ring.full(), ring.parity());
  read(0);
  int done = 0;  // stages of this tile
#pragma unroll 1
  do {
    read(1), multiply_half(0);
    u64& finished = ring.empty();
    ++done, --stages;
    if (stages > 0) ring.advance(stage_bytes(WIDTH, split_k));  // reading the last stage again is harmless
    barrier_wait(ring.full(), ring.parity());
    read(0), multiply_half(1);
    warp_arrive(finished, stages > 0);
    if (done == tile_stages && stages > 0) store_tile(), clear<WIDTH>(acc), done = 0;
  } while (stages > 0);
}
