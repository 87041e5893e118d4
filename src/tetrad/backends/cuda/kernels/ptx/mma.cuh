// The tensor cores. Both instructions take the same A fragment: four words for each thread.
#pragma once
#include "common/types.cuh"

// d += a @ b, for 16 rows, 8 tokens and 32 bytes of columns of each warp. The tokens have the weights' type, or are
// E4M3 if that has 8 bits, which needs sm_89 or later.
template <class Operand> DEV void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(COLUMNS, TYPES)                                                               \
  asm volatile("mma.sync.aligned.m16n8k" COLUMNS ".row.col.f32." TYPES ".f32 "            \
               "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                    \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (SAME<Operand, F16>) MMA("16", "f16.f16");
  else if constexpr (SAME<Operand, Bf16>) MMA("16", "bf16.bf16");
  else if constexpr (SAME<Operand, E4m3>) MMA("32", "e4m3.e4m3");
  else MMA("32", "e5m2.e4m3");
#undef MMA
}

// Starts d = a @ b, or with `add` d += a @ b, for 64 rows, WIDTH tokens and 32 bytes of columns of each warpgroup.
// b describes tokens in shared memory.
template <class Operand, int WIDTH> DEV void wgmma(float* d, const u32 (&a)[4], u64 b, bool add);
#include "ptx/wgmma_widths.cuh"  // wgmma_source.py generates it, since each width has its own list of operands

DEV void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int RUNNING> DEV void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
}
