// MXFP4: fp4 * a power of two for each 32 columns. format.cuh says what the members are for.
#pragma once
#include "formats/fp4.cuh"

template <class Scheme>
struct Mxfp4 {
  static constexpr int CODE_BITS = 4, GROUP_COLUMNS = 32;
  static constexpr int QUAD_SCALE_BYTES = SUBTILE_COLUMNS / GROUP_COLUMNS * 2, QUAD_ORIGIN_BYTES = 0;
  static constexpr int ROW_SCALE_BYTES = 1, GLOBAL_SCALE_BYTES = 0;
  template <class Operand> static constexpr bool NEEDS_MANY_REGISTERS = false;
  using Fp8Operand = E5m2;  // the high byte of an FP16, which holds all of a weight

  // A row's largest scale is stored as 2^TOP_EXPONENT. In either type, the code 1.0 under it decodes to 2.
  template <class Operand> DEV static float row_scale(const uint4& stored, int row) {
    return exponent_row_scale(stored, row, -FP4_EXPONENT<Bf16> - Bf16::TOP_EXPONENT);
  }

  template <class Operand> DEV static void decode(u32 codes, const Groups& groups, int group, u32 (&a)[4]) {
    constexpr u32 BF16_EXPONENTS = in_both_halves(0x7f80);
    const u32 scales = fp4_scale_bytes(groups, group) & BF16_EXPONENTS;
    decode_fp4<Operand>(codes, SAME<Operand, F16> ? narrow_scales(scales) : scales, a);
  }

  // Four weights of the even row, and four of the odd.
  DEV static uint2 decode_to_fp8(u32 codes, const Groups& groups, int group) {
    constexpr u32 HIGH_BYTES = 0x7531;
    u32 a[4];
    decode<F16>(codes, groups, group, a);
    return {__byte_perm(a[0], a[2], HIGH_BYTES), __byte_perm(a[1], a[3], HIGH_BYTES)};
  }

  // The eight E5M2 magnitudes of one group of one row.
  struct Table {
    static constexpr int SCALE_PAIR_BYTES = 2;
    static constexpr int ONE_EXPONENT = 13;  // of the code 1.0 under the row's largest scale: its 6 just fits
    uint2 magnitudes;

    DEV static float row_scale(const uint4& stored, int row) { return exponent_row_scale(stored, row, -ONE_EXPONENT); }

    // A scale more than 2^26 below the row's largest counts as 2^26 below, where the code 0.5 is still normal.
    DEV void build(u32 scale_pair, int row) {
      constexpr u32 LARGEST_SCALE = 254, E5M2_BIAS = 15, TO_FIELD = LARGEST_SCALE - ONE_EXPONENT - E5M2_BIAS;
      const u32 field = max(byte_of(scale_pair, row), TO_FIELD + 2) - TO_FIELD;  // the exponent field of 1.0
      // 1.0 is the byte 4 * field. From it, 0.5, 1 and 1.5 lie -4, 0 and 2 away; and 2, 3, 4 and 6 lie 4, 6, 8 and 10.
      magnitudes = {field * 0x04040400 + 0x01fffc00, field * 0x04040404 + 0x0a080604};
    }

    // The first or the second four of a word's eight weights.
    DEV u32 look_up(u32 codes, int half) const {
      constexpr u32 SIGNS = 0x80808080, MAGNITUDES = 0x77777777;
      return mask_and_set(codes << half * 4, SIGNS, pick_four(magnitudes, codes & MAGNITUDES, half));
    }
  };
};
