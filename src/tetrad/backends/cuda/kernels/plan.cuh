// The plan: what a routing kernel hands to the GEMM kernel. It lives in per-call scratch and needs no initial value.
#pragma once
#include "ptx.cuh"

constexpr u32 ALL_LANES = ~0u;
constexpr int WIDTHS = MAX_WIDTH / 8;  // the tensor cores take tokens in steps of 8
constexpr int ANY_WIDTH = WIDTHS + 1;

DEV int ceil_div(int a, int b) { return (int)(((u32)a + b - 1) / b); }

DEV u32 word(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

DEV int warp_running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_up_sync(ALL_LANES, value, distance);
    if (threadIdx.x % 32 >= distance) value += other;
  }
  return value;
}

// Up to MAX_WIDTH adjacent slots of the sorted route list, all for one expert.
struct __align__(16) Chunk {
  u16 expert;
  u16 shared;    // other chunks read this expert's weights too
  int first;     // slot
  int count;
  int finished;  // progress of a layer's first GEMM on this chunk, then the tokens that are quantized; from 0
};

struct Plan {
  int ticket;  // the next work item, counted from 0 by the GEMM kernel
  int unused[7];
  // Chunks are listed widest first. The last tail[w] are whole experts of at most 8 * w tokens; tail[ANY_WIDTH] is all.
  int tail[32];

  DEV Chunk* chunks() { return (Chunk*)(this + 1); }
};
