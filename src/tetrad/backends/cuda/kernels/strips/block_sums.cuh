// Where the warps of a block add up their parts, in a fixed order: [result][warp][quad], after the rings.
// A result is a row of the output: a route of gate_up's bundle, or a token.
#pragma once
#include "strips/stream.cuh"

DEV float2* block_sums(const StripArgs& args, u32 result) {
  return (float2*)(dynamic_shared() + args.memory.sums_start) + result * (blockDim.x / 4);
}

DEV float2& sum_of_own_quad(const StripArgs& args, u32 result) { return block_sums(args, result)[threadIdx.x / 4]; }

// For a warp with one bundle, whose routes are the results.
DEV void keep_products(const StripArgs& args, const Bundle& bundle, const Products& products) {
#pragma unroll
  for (u32 i = 0; i < 2; ++i)
    if (const u32 column = threadIdx.x % 4 * 2 + i; column < bundle.count)
      sum_of_own_quad(args, column) = products.of_route[i];
}

// Called by the whole block. For each result and pair of rows, some thread calls store(result, even row, totals).
template <class Store>
DEV void add_up_parts(const StripArgs& args, u32 block, u32 results, Store store) {
  __syncthreads();
  const u32 quads = STRIP_QUADS << args.strip_shift;  // of one part
#pragma unroll 1
  for (u32 item = threadIdx.x; item < results * quads; item += blockDim.x) {
    const u32 quad = item & quads - 1, result = item / STRIP_QUADS >> args.strip_shift;
    const float2* parts = block_sums(args, result) + quad;
    float2 total = {};
#pragma unroll 1
    for (u32 first = 0; first < args.parts.value; first += 8) {
#pragma unroll
      for (u32 part = first; part < first + 8; ++part) {
        const float2 sum = part < args.parts.value ? parts[part * quads] : float2{};
        total.x += sum.x, total.y += sum.y;
      }
    }
    const u32 row = Strip{(block << args.strip_shift) + quad / STRIP_QUADS}.even_row(quad % STRIP_QUADS);
    if (row < args.gemm.n) store(result, row, total);
  }
}
