// INT4: (code - zero point) * scale. format.cuh says what the members are for.
//
// In each half of a word of codes, the nibbles alternate between the even row and the odd. They are masked where they
// lie, so one step of a code counts a tiny power of two, which the row scale makes up for.
#pragma once
#include "formats/integer.cuh"

template <class Scheme>
struct Int4 {
  static constexpr bool WHOLE_ROW = Scheme::GROUP == 0;  // its scale is then the row scale
  static constexpr int CODE_BITS = 4, GROUP_COLUMNS = WHOLE_ROW ? SUBTILE_COLUMNS : Scheme::GROUP;
  static constexpr int QUAD_SCALE_BYTES = WHOLE_ROW ? 0 : SUBTILE_COLUMNS / GROUP_COLUMNS * 4;
  static constexpr int QUAD_ORIGIN_BYTES = Scheme::ZEROS ? SUBTILE_COLUMNS / GROUP_COLUMNS : 0;
  static constexpr int ROW_SCALE_BYTES = WHOLE_ROW ? 2 : 1, GLOBAL_SCALE_BYTES = 0;
  using Fp8Operand = E4m3;

  template <class Operand> static constexpr bool NEEDS_MANY_REGISTERS = Scheme::FP16_SCALES && SAME<Operand, Bf16>;

  static constexpr u32 ZERO_CODE = 8, ZERO_CODES = in_both_halves(ZERO_CODE * 0x11);
  static constexpr u32 ZERO_CODE_STEPS = ZERO_CODE | ZERO_CODE << 4 << 16;  // in BF16: the even row's, and the odd's

  // The exponent of one step of a code.
  //   BF16: the bit pattern n < 256 is exactly n * 2^-133, and the odd row's nibble lies four bits higher.
  //   FP16: 15 steps under a scale of the top binade stay below the largest FP16.
  //   E4M3, which is rounded from FP16: they stay below 240.
  template <class Operand> DEV static constexpr int step_exponent(int row) {
    return SAME<Operand, Bf16> ? -133 + row % 2 * 4 : SAME<Operand, F16> ? -4 : -12;
  }

  template <class Operand> DEV static float row_scale(const uint4& stored, int row) {
    const int shift = -step_exponent<Operand>(row) - (SAME<Operand, Bf16> ? Bf16::TOP_EXPONENT : F16::TOP_EXPONENT);
    return integer_row_scale<Scheme>(stored, row, shift);
  }

  // Code minus zero point, exactly, for register i of a fragment. `zeros` holds both rows', placed as the codes are.
  template <class Operand> DEV static u32 steps(u32 codes, u32 zeros, int i) {
    const u32 mask = in_both_halves(0xf) << i % 2 * 4, shifted = codes >> i / 2 * 8;
    if constexpr (SAME<Operand, Bf16>) {
      return subtract_pair<Bf16>(shifted & mask, zeros & mask);
    } else {
      // Under the exponent field e, FP16's bit 0 counts 2^(e - 25), and its bit 4 counts 2^(e - 21).
      const u32 exponent = in_both_halves(step_exponent<Operand>(i) + (i % 2 ? 21 : 25) << 10);
      return subtract_pair<F16>(mask_and_set(shifted, mask, exponent), zeros & mask | exponent);
    }
  }

  // For E4m3, `a` is still in FP16.
  template <class Operand> DEV static void decode(u32 codes, const Groups& groups, int group, u32 (&a)[4]) {
    constexpr bool TO_BF16 = SAME<Operand, Bf16>;
    constexpr bool FP16_SCALES = WHOLE_ROW ? !TO_BF16 : Scheme::FP16_SCALES;
    u32 scales = WHOLE_ROW ? TOP_POWERS<Operand> : word(groups.scales, group);
    const u32 zeros = Scheme::ZEROS ? __byte_perm(groups.origins.x, 0, group * 0x1111) : ZERO_CODES;
    if constexpr (!TO_BF16 && !FP16_SCALES) scales = narrow_scales(scales);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (!TO_BF16) {
        a[i] = multiply_pair<F16>(steps<Operand>(codes, zeros, i), of_row(scales, i));
      } else if constexpr (FP16_SCALES) {
        // An FP16 scale is the sum of two BF16 values. The product with the small one is exact, so the FMA rounds once.
        const float scale = widen<F16>(scales, i % 2) * power_of_two(Bf16::TOP_EXPONENT - F16::TOP_EXPONENT);
        const u32 high = __float_as_uint(scale), low = __float_as_uint(scale - __uint_as_float(high & 0xffff0000));
        const u32 own = steps<Bf16>(codes, zeros, i);
        a[i] = fma_pair<Bf16>(own, high_twice(high), multiply_pair<Bf16>(own, high_twice(low)));
      } else if constexpr (Scheme::ZEROS) {
        a[i] = multiply_pair<Bf16>(steps<Bf16>(codes, zeros, i), of_row(scales, i));
      } else {
        // The product of -8 steps with a scale is exact, so the FMA rounds once.
        const u32 offsets = multiply_pair<Bf16>(scales, ZERO_CODE_STEPS | in_both_halves(0x8000));
        const u32 masked = codes >> i / 2 * 8 & in_both_halves(0xf) << i % 2 * 4;
        a[i] = fma_pair<Bf16>(masked, of_row(scales, i), of_row(offsets, i));
      }
    }
  }

  // Four weights of the even row, and four of the odd.
  DEV static uint2 decode_to_fp8(u32 codes, const Groups& groups, int group) {
    u32 a[4];
    decode<E4m3>(codes, groups, group, a);
    return {join_pairs(round_to_e4m3(a[0]), round_to_e4m3(a[2])), join_pairs(round_to_e4m3(a[1]), round_to_e4m3(a[3]))};
  }

  // The E4M3 weights of one group of one row, by the low three bits of a code: one table for each sign.
  struct Table {
    static constexpr int SCALE_PAIR_BYTES = 4;
    uint2 positives;  // each byte is 0x80 + the magnitude's E4M3 code
    uint2 negatives;  // that code + 1

    DEV static float row_scale(const uint4& stored, int row) { return Int4::row_scale<E4m3>(stored, row); }

    // The first entry is 8 steps on the side that the scale's sign gives it, and 0 on the other.
    DEV void build(u32 scale_pair, int row) {
      // Pairs of FP16 values, times 2^-12: the step_exponent of E4M3.
      constexpr u32 STEPS_8_1 = 0x0c001800, STEPS_2_3 = 0x12001000, STEPS_4_5 = 0x15001400, STEPS_6_7 = 0x17001600;
      const u32 in_fp16 = Scheme::FP16_SCALES ? scale_pair : narrow_scales(scale_pair);
      const u32 minus_size = of_row(in_fp16 | in_both_halves(0x8000), row);  // the sign supplies the 0x80
      auto times = [&](u32 steps) { return round_to_e4m3(multiply_pair<F16>(minus_size, steps)); };
      const u32 low = join_pairs(times(STEPS_8_1), times(STEPS_2_3));
      const u32 high = join_pairs(times(STEPS_4_5), times(STEPS_6_7));
      const u32 scale_is_negative = pick_bytes(scale_pair, 0, 0x4449 + row * 2);  // 0xff or 0
      positives = {low & (scale_is_negative | ~0x7f), high};
      negatives = {(low & ~(scale_is_negative & 0x7f)) - 0x7f7f7f7f, high - 0x7f7f7f7f};
    }

    // The first or the second four of a word's eight weights. A nibble's top bit says that its weight is positive.
    // The table that it does not use gives it that entry's sign, as 0xff or 0, so the sum has the right sign.
    DEV u32 look_up(u32 codes, int half) const {
      return pick_four(positives, codes ^ 0x88888888, half) + pick_four(negatives, codes, half) - 0x80808080;
    }
  };
};
