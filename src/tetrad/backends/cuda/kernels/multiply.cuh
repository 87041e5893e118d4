// The main loop: a consumer warpgroup decodes two pieces per stage in registers and multiplies them by the tokens.
#pragma once
#include "pipeline.cuh"
#include "wgmma.cuh"

// [slab][8 tokens * 4 + row parity * 2 + token parity]. A tile of any width uses the front of the same registers.
using Accumulators = float[2][MAX_WIDTH / 2];

// Eight codes -> one A fragment of round((code - 8) * scale), up to the expert's power-of-two factor.
// The BF16 bit pattern n < 256 is exactly n * 2^-133, so a mask alone converts a nibble. `scales` holds the even
// row's scale times 2^133 and the odd row's times 2^129. -8 * scale is exact, so the FMA rounds once.
DEV void decode_int4(u32 codes, u32 scales, u32 (&a)[4]) {
  const u32 offsets = multiply_pair(scales, 0x80808008);  // times (-2^-130, -2^-126)
  a[0] = fma_pair(codes & 0x000f000f, low_twice(scales), low_twice(offsets));
  a[1] = fma_pair(codes & 0x00f000f0, high_twice(scales), high_twice(offsets));
  a[2] = fma_pair(codes >> 8 & 0x000f000f, low_twice(scales), low_twice(offsets));
  a[3] = fma_pair(codes >> 8 & 0x00f000f0, high_twice(scales), high_twice(offsets));
}

DEV u32 word(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// wgmma's descriptor for token rows of 128 swizzled bytes, 1024 bytes per 8 rows, from an address divided by 16.
DEV u64 token_descriptor(u32 sixteenths) { return 1ull << 62 | 64ull << 32 | sixteenths; }

constexpr int NARROW = 24;
constexpr int WIDE_BATCH = 4;
constexpr int STREAMED = 64;

// A batch is decoded while the one before it is multiplied. No wgmma is left running at the end of an iteration:
// with this many loops, ptxas would then serialise them all. The last stage is left unreleased.
// With more `stages` than `steps` it runs on through further tiles, and calls store_tile after all but the last.
template <int WIDTH, class StoreTile>
DEV void multiply(Accumulators& acc, Ring& ring, int group, u32 split, int steps, int stages, StoreTile store_tile) {
  constexpr int BATCH = WIDTH <= NARROW ? 2 : WIDE_BATCH, BATCHES = 8 / BATCH;  // in 16 columns
  pin(split);  // or what follows is computed for all 16 widths ahead of the loop over tiles, and spills
  const u32 thread = threadIdx.x % 128, my_pieces = group * 2 * PIECE_BYTES;
  const u32 my_codes = my_pieces + thread * 16, my_scales = my_pieces + PIECE_CODES + thread / 4 * 16;
  u32 my_tokens[2];
#pragma unroll
  for (u32 slab = 0; slab < 2; ++slab) my_tokens[slab] = STAGE_WEIGHTS / 16 + (group * 2 + slab) * split / 4 * WIDTH * 16;

  uint4 scales[2], codes[2][2];  // [slab], [64 columns][slab]
  u32 a[8][2][4];                // [16 columns][slab]
  u64 tokens[2];
  auto fetch = [&](bool next) {
    if (next) ring.advance(stage_bytes(WIDTH, split));
    barrier_wait(ring.full(), ring.parity());
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 piece = ring.address() + i % 2 * PIECE_BYTES;
      if (i < 2) scales[i] = load_shared(piece + my_scales);
      codes[i / 2][i % 2] = load_shared(piece + my_codes + i / 2 * (PIECE_CODES / 2));
    }
  };
  auto decode = [&](int batch) {
#pragma unroll
    for (int i = batch * BATCH * 2; i < (batch + 1) * BATCH * 2; ++i) {
      const int k = i / 2, slab = i % 2;
      decode_int4(word(codes[k / 4][slab], k % 4), word(scales[slab], k / 2), a[k][slab]);
#pragma unroll
      for (u32& part : a[k][slab]) pin(part);
    }
  };
  auto issue = [&](int batch, bool first_step) {
    if (batch == 0) {
#pragma unroll
      for (int slab = 0; slab < 2; ++slab)
        pin(tokens[slab] = token_descriptor(ring.address() / 16 + my_tokens[WIDTH * 4 <= MAX_SPLIT_TOKENS ? slab : 0]));
    }
    wgmma_fence();
#pragma unroll
    for (int i = batch * BATCH * 2; i < (batch + 1) * BATCH * 2; ++i) {
      const int k = i / 2, slab = i % 2;
      wgmma<WIDTH>(acc[slab], a[k][slab], tokens[slab] + k / 4 * WIDTH * 8 + k % 4 * 2, k > 0 || !first_step);
    }
    wgmma_commit();
  };

  // A narrow tile is bound by the decode, so it starts on the next stage while this one drains.
  // After the last stage it reads that one again, which keeps the loop free of branches.
  if (WIDTH <= NARROW) fetch(true), decode(0);
  int step = 0;
#pragma unroll 1
  do {
    if (WIDTH > NARROW) fetch(true), decode(0);
#pragma unroll
    for (int batch = 0; batch < BATCHES; ++batch) {
      issue(batch, step == 0);
      if (batch > 0) wgmma_wait<1>();
      if (batch + 1 < BATCHES) decode(batch + 1);
    }
    u64& finished = ring.empty();
    ++step, --stages;
    if (WIDTH <= NARROW) fetch(stages > 0), decode(0);
    wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) pin(acc[i % 2][i / 2]);
    warp_arrive(finished, stages > 0);
    if (WIDTH <= STREAMED && step == steps && stages > 0) store_tile(), step = 0;
  } while (stages > 0);
}
