// The main loop on Hopper's wgmma, which reads the tokens from shared memory itself.
#pragma once
#include "mainloop/operands.cuh"

// wgmma's descriptor of tokens in lines of 128 bytes. Addresses and strides count 16 bytes.
DEV u64 token_descriptor(u32 address) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, STRIDE_OF_8_TOKENS = u64(8 * LINE_BYTES / 16) << 32;
  return SWIZZLE_128 | STRIDE_OF_8_TOKENS | address / 16;
}

// Starts the wgmmas of one stage. One batch is decoded while the one before it is multiplied.
template <class Decoder, int WIDTH>
DEV void start_stage(Accumulators& acc, u32 stage, const Operands<Decoder, WIDTH>& mine, bool add) {
  // The widest tiles leave registers for only one slab's codes and two small batches. Others alternate between slabs.
  constexpr bool TIGHT = WIDTH > ROOMY_WIDTH;
  constexpr int STEPS = Decoder::STEPS, BATCH = TIGHT ? 2 : Decoder::BATCH;
  Decoder decoders[2];  // all three by slab
  typename Decoder::Codes codes[2][2];
  u64 tokens[2];
  auto load = [&](int slab, int half) {
    const u32 of_slab = stage + slab * SUBTILE_BYTES<typename Decoder::Format>;
    decoders[slab].load_scales(of_slab, mine.weights, half);
    if (half == 0) pin(tokens[slab] = token_descriptor(stage + mine.tokens[slab]));
    codes[slab][half] = Decoder::load_codes(of_slab, mine.weights, half);
  };
  static_assert(!TIGHT || !Decoder::BY_HALVES);
  if constexpr (!TIGHT) load(0, 0), load(1, 0);
#pragma unroll
  for (int first = 0; first < 2 * STEPS; first += BATCH) {
    auto slab_of = [&](int i) { return TIGHT ? first / STEPS : i % 2; };
    auto step_of = [&](int i) { return TIGHT ? first % STEPS + i : (first + i) / 2; };
    if (!TIGHT && first == (Decoder::BY_HALVES ? STEPS : 0)) load(0, 1), load(1, 1);
    if (TIGHT && first % STEPS == 0) load(slab_of(0), 0), load(slab_of(0), 1);
    if (TIGHT && first >= 2 * BATCH) wgmma_wait<1>();
    u32 a[BATCH][4];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      decoders[slab_of(i)].decode(codes[slab_of(i)], step_of(i), a[i]);
#pragma unroll
      for (u32& part : a[i]) pin(part);
    }
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int step = step_of(i), slab = slab_of(i);
      const u64 first_step = tokens[MAY_SPLIT_IN_FOUR<WIDTH> ? slab : 0];
      const u64 b = first_step + step / 4 * (WIDTH * LINE_BYTES / 16) + step % 4 * 2;  // four steps to a line
      wgmma<typename Decoder::Operand, WIDTH>(acc[slab], a[i], b, step > 0 || add);
    }
    wgmma_commit();
  }
}

// No wgmma is left running at the end of an iteration: with this many loops, ptxas would then serialise them all.
template <class Decoder, int WIDTH, class StoreTile>
DEV void multiply_wgmma(Accumulators& acc, Ring& ring, int warpgroup, int split_k, int tile_stages, int stages,
                        StoreTile store_tile) {
  const Operands<Decoder, WIDTH> mine(warpgroup, split_k);
  if constexpr (CUDA_RELEASE < 1209) {  // older compilers serialise a wgmma whose accumulators may be undefined
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) pin(acc[i % 2][i / 2] = 0);
  }
  int done = 0;  // stages of this tile
#pragma unroll 1
  do {
    ring.advance(stage_bytes(WIDTH, split_k));
    barrier_wait(ring.full(), ring.parity());
    start_stage(acc, ring.address(), mine, done > 0);
    wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) pin(acc[i % 2][i / 2]);
    ++done, --stages;
    warp_arrive(ring.empty(), stages > 0);
    if (WIDTH <= STREAMED_WIDTH<Decoder> && done == tile_stages && stages > 0) store_tile(), done = 0;
  } while (stages > 0);
}
