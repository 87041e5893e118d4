// The plan: what a routing kernel hands to the GEMM kernel. It lives in per-call scratch and needs no initial value.
#pragma once
#include "common/types.cuh"

constexpr int WIDTHS = MAX_WIDTH / 8;  // how many there are: the tensor cores take tokens in steps of 8
constexpr int ANY_WIDTH = WIDTHS + 1;

// Up to MAX_WIDTH adjacent slots of the sorted route list, all for one expert.
struct __align__(16) Chunk {
  u16 expert;
  u16 shares_weights;  // with other chunks of this expert
  int first_slot;
  int tokens;
  int progress;  // of a layer's first GEMM on this chunk; pipeline/handover.cuh counts it, from 0
};

struct Plan {
  int next_item;  // the work queue: the GEMM kernel counts it up, from 0
  int unused[7];
  // Chunks are listed widest first. The last tail[w] are whole experts of at most 8 * w tokens; tail[ANY_WIDTH] is all.
  int tail[32];

  DEV Chunk* chunks() { return (Chunk*)(this + 1); }
};
