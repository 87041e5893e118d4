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

constexpr int MODE = 1;
constexpr int BATCH = 2;

// Leaves the last stage unreleased.
template <int WIDTH>
DEV void multiply(Accumulators& acc, Ring& ring, int group, int split, int steps) {
  const int thread = threadIdx.x % 128;
  const u32 my_codes = group * 2 * PIECE_BYTES + thread * 16, my_scales = group * 2 * PIECE_BYTES + PIECE_CODES + thread / 4 * 16;
  u32 my_tokens[2];
#pragma unroll
  for (int slab = 0; slab < 2; ++slab) my_tokens[slab] = (STAGE_WEIGHTS + (group * 2 + slab) * split / 4 * WIDTH * 256) / 16;

  u32 a[2][BATCH][2][4];
#pragma unroll 1
  for (int step = 0;;) {
    u64& previous = ring.empty();
    ring.advance(stage_bytes(WIDTH, split));
    barrier_wait(ring.full(), ring.parity());
    const u32 stage = ring.address();
    uint4 codes[2], scales[2];
#pragma unroll
    for (int k0 = 0; k0 < 8; k0 += BATCH) {
      auto& fragments = a[k0 / BATCH % 2];
#pragma unroll
      for (int slab = 0; slab < 2; ++slab) {
        if (k0 == 0) scales[slab] = load_shared(stage + my_scales + slab * PIECE_BYTES);
        if (k0 % 4 == 0) codes[slab] = load_shared(stage + my_codes + slab * PIECE_BYTES + k0 / 4 * (PIECE_CODES / 2));
      }
#pragma unroll
      for (int i = 0; i < BATCH * 2; ++i) {
        const int k = k0 + i / 2, slab = i % 2;
        decode_int4(word(codes[slab], k % 4), word(scales[slab], k / 2), fragments[i / 2][slab]);
#pragma unroll
        for (u32& part : fragments[i / 2][slab]) pin(part);
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < BATCH * 2; ++i) {
        const int k = k0 + i / 2, slab = i % 2;
        const u64 tokens = token_descriptor(stage / 16 + my_tokens[slab] + k / 4 * WIDTH * 8 + k % 4 * 2);
        wgmma<WIDTH>(acc[slab], fragments[i / 2][slab], tokens, k > 0 || step > 0);
      }
      wgmma_commit();
      if (MODE == 0 || (MODE == 1 && k0 + BATCH == 8)) wgmma_wait<0>();
      else wgmma_wait<1>();
      if (MODE == 2 && k0 == 0 && step > 0) warp_arrive(previous);
    }
    if (++step == steps) break;
    if (MODE != 2) warp_arrive(ring.empty());
  }
  if (MODE == 2) wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) pin(acc[i % 2][i / 2]);
}

// Branches to the main loop of this width, by bisection.
template <int LOW = 1, int HIGH = WIDTHS>
DEV void multiply(Accumulators& acc, Ring& ring, int group, int split, int steps, int width) {
  constexpr int MIDDLE = (LOW + HIGH) / 2;
  if constexpr (LOW == HIGH) multiply<LOW * 8>(acc, ring, group, split, steps);
  else if (width <= MIDDLE * 8) multiply<LOW, MIDDLE>(acc, ring, group, split, steps, width);
  else multiply<MIDDLE + 1, HIGH>(acc, ring, group, split, steps, width);
}
