// Arithmetic. A pair is a word of two values of the type T, which is Bf16 or F16.
#pragma once
#include "common/types.cuh"

// bits & mask | set, which the compiler would make two instructions.
DEV u32 mask_and_set(u32 bits, u32 mask, u32 set) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(d) : "r"(bits), "r"(mask), "r"(set));
  return d;
}

template <class T> DEV u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 d;
  if constexpr (SAME<T, F16>) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

template <class T> DEV u32 multiply_pair(u32 a, u32 b) {
  u32 d;
  if constexpr (SAME<T, F16>) asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  else if constexpr (BULK) asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  else d = fma_pair<Bf16>(a, b, 0x80008000);  // plus -0
  return d;
}

template <class T> DEV u32 subtract_pair(u32 a, u32 b) {
  u32 d;
  if constexpr (SAME<T, F16>) asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  else if constexpr (BULK) asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  else d = fma_pair<Bf16>(b, 0xbf80bf80, a);  // times -1
  return d;
}

DEV u32 low_twice(u32 a) {
  u32 d;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(d) : "r"(a));
  return d;
}

DEV u32 high_twice(u32 a) {
  u32 d;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(d) : "r"(a));
  return d;
}

// bits >> 16, as a dot product: shifts share a pipe with masks and permutes.
DEV u32 high_half(u32 bits) {
  u32 d;
  asm("dp2a.lo.u32.u32 %0, %1, 0x100, 0;" : "=r"(d) : "r"(bits));
  return d;
}

template <class T> DEV u32 round_pair(float low, float high) {
  u32 d;
  if constexpr (SAME<T, F16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  return d;
}

template <class T> DEV float widen(u32 pair, int which) {
  float d = __uint_as_float(which ? pair & 0xffff0000 : pair << 16);
  if constexpr (SAME<T, F16>) asm("cvt.f32.f16 %0, %1;" : "=f"(d) : "h"(u16(pair >> which * 16)));
  return d;
}

// Each of the four low nibbles of `picks` picks a byte, or from 8 on that byte's sign, as 0 or 0xff.
DEV u32 pick_bytes(u32 low, u32 high, u32 picks) {
  u32 d;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(low), "r"(high), "r"(picks));
  return d;
}

// Pairs of E4M3 values, from two floats, from an FP16 pair, and back to that.
DEV u16 round_to_e4m3(float low, float high) {
  u16 d;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(d) : "f"(high), "f"(low));
  return d;
}

DEV u16 round_to_e4m3(u32 pair) {
  u16 d;
  asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(d) : "r"(pair));
  return d;
}

DEV u32 widen_e4m3(u16 pair) {
  u32 d;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(d) : "h"(pair));
  return d;
}

// ptxas makes this a part of the conversions.
DEV u32 join_pairs(u16 low, u16 high) {
  u32 d;
  asm("mov.b32 %0, {%1, %2};" : "=r"(d) : "h"(low), "h"(high));
  return d;
}

// Unlike fminf and fmaxf, these two pass a NaN on.
DEV float at_most(float a, float b) {
  float d;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}

DEV float at_least(float a, float b) {
  float d;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}

DEV float fast_exp2(float a) {
  float d;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(d) : "f"(a));
  return d;
}

DEV float fast_reciprocal(float a) {
  float d;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(d) : "f"(a));
  return d;
}

DEV float fast_tanh(float a) {
  float d;
  asm("tanh.approx.f32 %0, %1;" : "=f"(d) : "f"(a));
  return d;
}
