// What the integer formats share: their row scales, and the decode of codes that are a byte each.
#pragma once
#include "formats/format.cuh"

// 2^TOP_EXPONENT, twice. It stands for the scales where a whole row has only one, which is then its row scale.
template <class Operand> constexpr u32 TOP_POWERS = in_both_halves(SAME<Operand, Bf16> ? 0x7f00 : 0x7800);

// That of `row`, times 2^shift.
template <class Scheme>
DEV float integer_row_scale(const uint4& stored, int row, int shift) {
  if constexpr (Scheme::GROUP > 0) return exponent_row_scale(stored, row, shift);
  else if constexpr (Scheme::FP16_SCALES) return widen<F16>(word(stored, row / 2), row % 2) * power_of_two(shift);
  else return widen<Bf16>(word(stored, row / 2), row % 2) * power_of_two(shift);
}

// The exponent of one step of a byte.
//   BF16: the bit pattern n < 256 is exactly n * 2^-133.
//   FP16: 256 steps under a scale of the top binade stay below the largest FP16.
template <class Operand> constexpr int BYTE_STEP_EXPONENT = SAME<Operand, Bf16> ? -133 : -8;

// What lies above such a byte. Under the exponent field e, FP16's bit 0 counts 2^(e - 25).
template <class Operand> constexpr u32 HIGH_BYTE = SAME<Operand, Bf16> ? 0 : BYTE_STEP_EXPONENT<F16> + 25 << 2;

template <class Operand> constexpr u32 MIDDLE_BYTES = in_both_halves(HIGH_BYTE<Operand> << 8 | 128);

// Two of a word's bytes as a pair. The difference of two such pairs counts steps, exactly.
template <class Operand>
DEV u32 pair_of_bytes(u32 bytes, int low, int high) {
  return __byte_perm(bytes, HIGH_BYTE<Operand>, 0x4040 | high << 8 | low);
}

// For register i of a fragment. In each word, the bytes alternate between the even row and the odd.
template <class Operand>
DEV u32 byte_codes(uint2 codes, int i) {
  return pair_of_bytes<Operand>(i < 2 ? codes.x : codes.y, i % 2, i % 2 + 2);
}
