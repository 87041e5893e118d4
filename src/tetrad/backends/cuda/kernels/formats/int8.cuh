// INT8: (code - zero point) * scale. format.cuh says what the members are for.
#pragma once
#include "formats/integer.cuh"

template <class Scheme>
struct Int8 {
  static constexpr bool WHOLE_ROW = Scheme::GROUP == 0;
  static constexpr int CODE_BITS = 8, GROUP_COLUMNS = WHOLE_ROW ? SUBTILE_COLUMNS : Scheme::GROUP;
  static constexpr int QUAD_SCALE_BYTES = WHOLE_ROW ? 0 : SUBTILE_COLUMNS / GROUP_COLUMNS * 4;
  static constexpr int QUAD_ORIGIN_BYTES = Scheme::ZEROS ? SUBTILE_COLUMNS / GROUP_COLUMNS * 2 : 0;
  static constexpr int ROW_SCALE_BYTES = WHOLE_ROW ? 2 : 1, GLOBAL_SCALE_BYTES = 0;
  template <class Operand> static constexpr bool NEEDS_MANY_REGISTERS = true;

  template <class Operand> DEV static float row_scale(const uint4& stored, int row) {
    return integer_row_scale<Scheme>(stored, row, -BYTE_STEP_EXPONENT<Operand> - Operand::TOP_EXPONENT);
  }

  template <class Operand> DEV static void decode(uint2 codes, const Groups& groups, int group, u32 (&a)[4]) {
    constexpr bool TO_BF16 = SAME<Operand, Bf16>;
    constexpr bool FP16_SCALES = WHOLE_ROW ? !TO_BF16 : Scheme::FP16_SCALES;
    u32 scales = WHOLE_ROW ? TOP_POWERS<Operand> : word(groups.scales, group);
    if constexpr (!TO_BF16 && !FP16_SCALES) scales = narrow_scales(scales);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own_zero = group % 2 * 2 + i % 2;  // a word holds two groups' for both rows
      const u32 zeros = Scheme::ZEROS ? pair_of_bytes<Operand>(word(groups.origins, group / 2), own_zero, own_zero)
                                      : MIDDLE_BYTES<Operand>;
      if constexpr (TO_BF16 && FP16_SCALES) {
        // A weight has up to 19 bits, so it is made in FP32. There a byte goes where BF16 has its low byte.
        const float scale = widen<F16>(scales, i % 2) * power_of_two(Bf16::TOP_EXPONENT - F16::TOP_EXPONENT);
        const float offset = -widen<Bf16>(zeros, 0) * scale;
        auto weight = [&](int byte) {
          return fmaf(__uint_as_float(__byte_perm(i < 2 ? codes.x : codes.y, 0, 0x4044 | byte << 8)), scale, offset);
        };
        a[i] = round_pair<Bf16>(weight(i % 2), weight(i % 2 + 2));
      } else if constexpr (TO_BF16 && !Scheme::ZEROS) {
        // -128 steps times a scale is exact, so the FMA rounds once.
        const u32 offsets = multiply_pair<Bf16>(scales, MIDDLE_BYTES<Bf16> | in_both_halves(0x8000));
        a[i] = fma_pair<Bf16>(byte_codes<Bf16>(codes, i), of_row(scales, i), of_row(offsets, i));
      } else {
        a[i] = multiply_pair<Operand>(subtract_pair<Operand>(byte_codes<Operand>(codes, i), zeros), of_row(scales, i));
      }
    }
  }
};
