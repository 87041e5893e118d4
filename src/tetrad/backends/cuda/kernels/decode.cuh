// From a packed piece to the A fragments that wgmma and mma.sync share. Formats differ only here.
//
// Each decoded weight is its exact value, rounded at most once to the activations' type, divided by its row's factor.
// layouts.py, scaling.py and fp4_words.py say how it was packed. programs.py defines the scheme:
// INT4, MXFP4 or NVFP4; GROUP, which is 0 for a whole row; ZEROS; FP16_SCALES; and FP16, for the activations.
//
// With FP8, INT4 is decoded to FP16 and rounded again to E4M3. MXFP4 fits E5M2, which is the high byte of an FP16.
// Weights that are packed for FP8 have TABLES, and tables.cuh decodes them.
#pragma once
#include "plan.cuh"

// A panel is two slabs of 64 rows; a piece is 128 columns of a slab. A quad of threads shares an even and an odd row.
constexpr int PANEL_ROWS = 128, PIECE_COLUMNS = 128, PIECE_CODES = 4096;
constexpr int GROUP_COLUMNS = GROUP ? GROUP : PIECE_COLUMNS, PIECE_GROUPS = PIECE_COLUMNS / GROUP_COLUMNS;
constexpr int QUAD_SCALES = GROUP ? PIECE_GROUPS * (INT4 ? 4 : 2) : 0, QUAD_ZEROS = ZEROS ? PIECE_GROUPS : 0;  // bytes
constexpr int PIECE_BYTES = PIECE_CODES + 32 * (QUAD_SCALES + QUAD_ZEROS);

constexpr bool TO_FP16 = FP16 || FP8;

// Of a pair that holds the even row's value and the odd row's, the one for register i of a fragment, in both halves.
DEV u32 of_row(u32 pair, int i) { return i % 2 ? high_twice(pair) : low_twice(pair); }

// Stored scales are in their type's top binade, so a change of type is a factor of 2^112.
DEV u32 narrow_scales(u32 pair) {
  pair = multiply_pair<false>(pair, 0x07800780);
  return round_pair<true>(widen<false>(pair, 0), widen<false>(pair, 1));
}

// `zeros` holds both rows' zero points in bytes 0 and 2, as `codes` holds its codes.
DEV void decode_int4(u32 codes, u32 scales, u32 zeros, u32 (&a)[4]) {
  constexpr bool HALF_SCALES = GROUP ? FP16_SCALES : TO_FP16;
  if constexpr (TO_FP16 && !HALF_SCALES) scales = narrow_scales(scales);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 mask = 0x000f000f << i % 2 * 4, shifted = codes >> i / 2 * 8;
    if constexpr (TO_FP16) {
      // Under these exponents, a nibble counts 2^-4 in either place; with FP8 2^-12, so that weights stay below 240.
      const u32 exponent = (i % 2 ? 0x44004400 : 0x54005400) - FP8 * 0x20002000;
      const u32 steps = subtract_pair<true>(mask_and_set(shifted, mask, exponent), zeros & mask | exponent);
      a[i] = multiply_pair<true>(steps, of_row(scales, i));
    } else if constexpr (HALF_SCALES) {
      // An FP16 scale is the sum of two BF16 values. The product with the small one is exact, so the FMA rounds once.
      const float scale = widen<true>(scales, i % 2) * 0x1p112f;
      const u32 high = __float_as_uint(scale), low = __float_as_uint(scale - __uint_as_float(high & 0xffff0000));
      const u32 steps = subtract_pair<false>(shifted & mask, zeros & mask);
      a[i] = fma_pair(steps, high_twice(high), multiply_pair<false>(steps, high_twice(low)));
    } else if constexpr (ZEROS) {
      a[i] = multiply_pair<false>(subtract_pair<false>(shifted & mask, zeros & mask), of_row(scales, i));
    } else {
      // The BF16 bit pattern n < 256 is exactly n * 2^-133, so a mask alone converts a nibble.
      // -8 * scale is exact, so the FMA rounds once.
      const u32 offsets = multiply_pair<false>(scales, 0x80808008);  // times (-2^-130, -2^-126)
      a[i] = fma_pair(shifted & mask, of_row(scales, i), of_row(offsets, i));
    }
  }
}

DEV u32 rotate_left(u32 bits, int by) { return __funnelshift_l(bits, bits, by); }

// Every product is exact.
DEV void decode_fp4(u32 codes, u32 scales, u32 (&a)[4]) {
  if constexpr (MXFP4) scales = TO_FP16 ? narrow_scales(scales & 0x7f807f80) : scales & 0x7f807f80;
  else scales = FP16 ? (scales & 0x0ff00ff0) * 8 : mask_and_set(scales, 0x0ff00ff0, 0x70007000);
  const u32 views[4] = {codes, codes << 4, codes << 6 ^ rotate_left(codes, 10), codes << 6 ^ rotate_left(codes, 12)};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 values = views[i] & 0x81c081c0;  // in BF16, times 2^-126; moved for FP16, times 2^-14
    a[i] = multiply_pair<TO_FP16>(TO_FP16 ? values * 9 & 0x8e008e00 : values, of_row(scales, i));
  }
}

// A thread's scales and zero points for a piece, or for one of its two halves.
template <int PARTS>
struct Groups {
  static constexpr int SCALE_BYTES = QUAD_SCALES > 4 ? QUAD_SCALES / PARTS : QUAD_SCALES;
  static constexpr int ZERO_BYTES = QUAD_ZEROS > 1 ? QUAD_ZEROS / PARTS : QUAD_ZEROS;
  uint4 scales;
  u32 zeros;

  DEV void load(u32 scales_at, u32 zeros_at, int part) {
    if constexpr (GROUP > 0) scales = load_shared<SCALE_BYTES>(scales_at + part * (QUAD_SCALES - SCALE_BYTES));
    else scales.x = TO_FP16 ? 0x78007800 : 0x7f007f00;  // the largest power of two
    if constexpr (ZEROS) zeros = load_shared<ZERO_BYTES>(zeros_at + part * (QUAD_ZEROS - ZERO_BYTES)).x;
  }

  // Eight codes -> the fragment of columns 16 * k to 16 * k + 15 of this part.
  DEV void decode(u32 codes, int k, u32 (&a)[4]) const {
    const int group = k * 16 / GROUP_COLUMNS;
    const u32 pair = word(scales, INT4 ? group : group / 2);
    if constexpr (INT4) decode_int4(codes, pair, ZEROS ? __byte_perm(zeros, 0, group * 0x1111) : 0x00880088, a);
    else decode_fp4(codes, group % 2 ? rotate_left(pair, 24) : pair, a);
  }

  // In FP8: word k of two threads' codes -> the fragment of step k.
  DEV void decode(const uint4 (&codes)[2], int k, u32 (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      u32 wide[4];
      decode(word(codes[i], k), k, wide);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        if constexpr (MXFP4) a[i * 2 + row] = __byte_perm(wide[row], wide[row + 2], 0x7531);
        else a[i * 2 + row] = join_pairs(round_to_e4m3(wide[row]), round_to_e4m3(wide[row + 2]));
      }
    }
  }
};

// What a thread's four rows were divided by. NVFP4 has only one factor for the even rows and one for the odd.
struct Factors {
  static constexpr int ROW_BYTES = NVFP4 ? 0 : GROUP ? 1 : 2, FIXED_BYTES = NVFP4 ? 16 : 0;
  const uint4 stored;

  DEV explicit Factors(u32 at) : stored(load_shared<NVFP4 ? 8 : 4 * ROW_BYTES>(at)) {}

  DEV float of(int row) const {
    const float of_int4 = FP8 ? 0x1p-3f : FP16 ? 0x1p-11f : row % 2 ? 0x1p2f : 0x1p6f;
    const float decoded = NVFP4 ? 0x1p7f : INT4 ? of_int4 : TABLES ? 0x1p-13f : 0x1p-1f;
    const u32 exponent = __byte_perm(stored.x, 0, 0x4440 + row) << 23;
    if constexpr (NVFP4) return __uint_as_float(row % 2 ? stored.y : stored.x) * decoded;
    else if constexpr (GROUP == 0) return widen<FP16_SCALES>(row < 2 ? stored.x : stored.y, row % 2) * decoded;
    else if (decoded < 1) return __uint_as_float(exponent) * decoded;
    else return __uint_as_float(exponent + __float_as_uint(decoded) - __float_as_uint(1));  // one instruction fewer
  }
};
