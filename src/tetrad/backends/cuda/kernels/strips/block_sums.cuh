// Where the warps of a block add up their sums, in a fixed order: [place][part][strip][quad], after the rings.
// A *place* is a column of the block's one bundle, or in down a route.
#pragma once
#include "strips/stream.cuh"

DEV float2* block_sums(const StripArgs& args) { return (float2*)(dynamic_shared() + args.memory.sums_start); }

// Where a thread's quad keeps its sums.
class OwnSums {
  const u32 first, per_place;

 public:
  DEV OwnSums(const StripArgs& args, const Share& share)
      : first(kept(((share.part << args.strip_shift) + share.strip_in_block) * STRIP_QUADS + threadIdx.x % 32 / 4)),
        per_place(share.parts.value * STRIP_QUADS << args.strip_shift) {}

  DEV void keep(const StripArgs& args, u32 place, float2 sums) const {
    block_sums(args)[place * per_place + first] = sums;
  }
};

// For a block with one bundle.
DEV void keep_products(const StripArgs& args, const Share& share, const Products& products) {
  const OwnSums own(args, share);
#pragma unroll
  for (u32 i = 0; i < 2; ++i)
    if (own_column(i) < args.width) own.keep(args, own_column(i), products.of_column[i]);
}

// Called by the whole block. A result is the sum of `terms` adjacent parts, of one place or several.
// For each result and pair of rows, some thread calls store(result, even row, totals).
template <class Store>
DEV void add_up(const StripArgs& args, u32 block, u32 results, u32 terms, Store store) {
  __syncthreads();
  const u32 quads = STRIP_QUADS << args.strip_shift;
#pragma unroll 1
  for (u32 item = threadIdx.x; item < results * quads; item += blockDim.x) {
    const u32 quad = item & quads - 1, result = item / STRIP_QUADS >> args.strip_shift;
    const float2* sums = block_sums(args) + result * terms * quads + quad;
    float2 total = {};
#pragma unroll 1
    for (int left = terms; left > 0; left -= 8, sums += 8 * quads) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float2 sum = i < left ? sums[i * quads] : float2{};
        total.x += sum.x, total.y += sum.y;
      }
    }
    const u32 row = Strip{(block << args.strip_shift) + quad / STRIP_QUADS}.even_row(quad % STRIP_QUADS);
    if (row < args.gemm.n) store(result, row, total);
  }
}
