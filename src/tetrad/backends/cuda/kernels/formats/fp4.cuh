// The decode of FP4 codes, which MXFP4 and NVFP4 share. formats/fp4.py explains the order of a word's bits.
#pragma once
#include "formats/format.cuh"

// A code's bits are moved to the sign, the lowest two bits of the exponent and the highest of the mantissa.
// So it reads as its value times the type's smallest normal number.
template <class T> constexpr int FP4_EXPONENT = 1 - T::TOP_EXPONENT;

// `scales` is a pair of T: the even row's and the odd row's. Every product is exact.
template <class T>
DEV void decode_fp4(u32 codes, u32 scales, u32 (&a)[4]) {
  constexpr u32 IN_BF16 = in_both_halves(0x81c0), IN_FP16 = in_both_halves(0x8e00);
  const u32 views[4] = {codes, codes << 4, codes << 6 ^ rotate_left(codes, 10), codes << 6 ^ rotate_left(codes, 12)};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    u32 values = views[i] & IN_BF16;
    if constexpr (SAME<T, F16>) values = values * 9 & IN_FP16;  // times 8 moves the magnitude, and once keeps the sign
    a[i] = multiply_pair<T>(values, of_row(scales, i));
  }
}

// A word of scales holds two groups' bytes for both rows. This puts one group's where a mask finds them.
DEV u32 fp4_scale_bytes(const Groups& groups, int group) {
  const u32 both = word(groups.scales, group / 2);
  return group % 2 ? rotate_left(both, 24) : both;
}
