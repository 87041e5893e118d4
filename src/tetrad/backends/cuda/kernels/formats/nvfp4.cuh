// NVFP4: fp4 * an E4M3 scale for each 16 columns * a global scale. format.cuh says what the members are for.
//
// A scale is stored as five bits of exponent and three of mantissa: the top of 2^7 times it, in FP16.
#pragma once
#include "formats/fp4.cuh"

template <class Scheme>
struct Nvfp4 {
  static constexpr int CODE_BITS = 4, GROUP_COLUMNS = 16;
  static constexpr int QUAD_SCALE_BYTES = SUBTILE_COLUMNS / GROUP_COLUMNS * 2, QUAD_ORIGIN_BYTES = 0;
  static constexpr int ROW_SCALE_BYTES = 0, GLOBAL_SCALE_BYTES = 16;  // the least that a copy moves
  template <class Operand> static constexpr bool NEEDS_MANY_REGISTERS = false;
  using Fp8Operand = E4m3;

  static constexpr int STORED_EXPONENT = 7;
  // In 16 bits a weight decodes to at most 6 * 448 * 2^-7. Times 2^4, that still fits E4M3.
  static constexpr int FP8_EXPONENT = 4;

  // `stored` is the even rows' global scale and the odd rows'. Both 16-bit types decode to the same values.
  template <class Operand> DEV static float row_scale(const uint4& stored, int row) {
    constexpr int SHIFT = -FP4_EXPONENT<F16> - STORED_EXPONENT - (SAME<Operand, E4m3> ? FP8_EXPONENT : 0);
    return __uint_as_float(word(stored, row % 2)) * power_of_two(SHIFT);
  }

  template <class Operand> DEV static void decode(u32 codes, const Groups& groups, int group, u32 (&a)[4]) {
    constexpr u32 STORED_BITS = in_both_halves(0x0ff0);         // where BF16 has them. FP16 has them three bits higher.
    constexpr u32 HIGH_EXPONENT_BITS = in_both_halves(0x7000);  // of BF16: they move FP16's top binade to its own
    const u32 bytes = fp4_scale_bytes(groups, group);
    if constexpr (SAME<Operand, F16>) decode_fp4<F16>(codes, (bytes & STORED_BITS) * 8, a);
    else decode_fp4<Bf16>(codes, mask_and_set(bytes, STORED_BITS, HIGH_EXPONENT_BITS), a);
  }

  // Four weights of the even row, and four of the odd.
  DEV static uint2 decode_to_fp8(u32 codes, const Groups& groups, int group) {
    constexpr u32 FACTOR = in_both_halves(F16::TOP_EXPONENT + FP8_EXPONENT << 10);  // in FP16
    u32 a[4];
    decode<F16>(codes, groups, group, a);
    auto rounded = [&](int i) { return round_to_e4m3(multiply_pair<F16>(a[i], FACTOR)); };
    return {join_pairs(rounded(0), rounded(2)), join_pairs(rounded(1), rounded(3))};
  }
};
