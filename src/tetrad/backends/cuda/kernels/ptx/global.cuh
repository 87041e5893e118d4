// Global memory.
#pragma once
#include "common/types.cuh"

// base + row * stride. ptxas makes one instruction of this, but three or four of a mad.wide.
template <class Byte> DEV Byte* row_address(Byte* base, u32 row, u32 stride) {
  Byte* address;
  asm("{.reg .u32 l, h; mov.b64 {l, h}, %3; mad.lo.cc.u32 l, %1, %2, l; madc.hi.u32 h, %1, %2, h; mov.b64 %0, {l, h};}"
      : "=l"(address) : "r"(row), "r"(stride), "l"(base));
  return address;
}

// Fills the front of the result.
template <int BYTES> DEV uint4 load_global(const char* at) {
  uint4 v;
  if constexpr (BYTES == 2) asm volatile("ld.global.u16 %0, [%1];" : "=r"(v.x) : "l"(at) : "memory");
  if constexpr (BYTES == 4) asm volatile("ld.global.u32 %0, [%1];" : "=r"(v.x) : "l"(at) : "memory");
  if constexpr (BYTES == 8) asm volatile("ld.global.v2.u32 {%0,%1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(at) : "memory");
  return v;
}

DEV void store_if(bool wanted, void* at, u16 value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u16 [%1], %2;}"
               ::"r"((u32)wanted), "l"(at), "h"(value));
}

DEV void store_if(bool wanted, void* at, u32 value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2;}"
               ::"r"((u32)wanted), "l"(at), "r"(value));
}

DEV void store_if(bool wanted, void* at, uint2 value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3};}"
               ::"r"((u32)wanted), "l"(at), "r"(value.x), "r"(value.y));
}

DEV int load_acquire(const int* at) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}

DEV void add_release(int* at, int value) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}
