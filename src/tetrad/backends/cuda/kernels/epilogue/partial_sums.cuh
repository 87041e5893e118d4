// The FP32 sums that a dense GEMM's blocks exchange when they share a tile's K.
//
// A block's sums for a tile are float4 [8 tokens][token parity][thread], for the 256 threads of a whole tile or the 128
// that end up with a split one. They lie in the block's shared memory if the tile is one cluster's. Otherwise block b's
// sums for tile t are entry b + t of `partials`. Either way they are added in the order of the blocks.
#pragma once
#include "epilogue/store.cuh"
#include "pipeline/dense_work.cuh"

DEV int partial_threads(const DenseArgs& args) { return args.split_k == 1 ? 256 : 128; }
DEV int partial_size(const DenseArgs& args) { return args.width / 4 * partial_threads(args); }

DEV float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

template <class Decoder>
DEV void store_partial(const Accumulators& acc, const Rows<Decoder>& rows, float4* partial, int threads, int width) {
  const uint4 row_scales = rows.load_row_scales();
#pragma unroll
  for (int j = 0; j < WIDTHS; ++j) {
    if (j * 8 == width) break;
#pragma unroll
    for (int t = 0; t < 2; ++t) partial[(j * 2 + t) * threads + threadIdx.x] = rows.results(acc, row_scales, j * 4 + t);
  }
}

// One thread's part of adding up a tile: every `stride`-th sum from `index` on. Those all have the same rows.
struct PartialAdder {
  u32 index, stride, size, first_row, live, first_token;
  char* out;

  DEV PartialAdder(const DenseArgs& args, u32 tile, u32 index, u32 stride) : index(index), stride(stride) {
    const u32 thread = index & partial_threads(args) - 1, slab = tile % args.chunk_tiles * tile_slabs(args.split_k);
    first_row = slab / 2 * PANEL_ROWS + thread / 4 * 4;
    live = live_rows(first_row, args.gemm(), slab, args.split_k);
    first_token = tile / args.chunk_tiles * args.width + thread % 4 * 2;
    size = live ? partial_size(args) : 0;
    out = args.gemm().out + first_row * 2;
  }

  // partial_of(i) is the sums of the tile's i-th block. COUNT * IN_FLIGHT loads are issued together.
  template <int COUNT, int IN_FLIGHT, class PartialOf>
  DEV void run(const DenseArgs& args, float4 bias, int blocks, PartialOf partial_of) {
    auto token_at = [&](u32 at) {
      const u32 line = at >> (args.split_k == 1 ? 8 : 7);  // divided by partial_threads
      return at < size ? first_token + line / 2 * 8 + line % 2 : ~0u;
    };
    for (; index < size; index += COUNT * stride) {
      float4 sums[COUNT] = {};
      for (int base = 0; base < blocks; base += IN_FLIGHT) {
        float4 loaded[IN_FLIGHT * COUNT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT * COUNT; ++i) {
          const u32 block = base + i / COUNT, at = index + i % COUNT * stride;
          loaded[i] = block < blocks && token_at(at) < args.tokens() ? partial_of(block)[at] : float4{};
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT * COUNT; ++i) sums[i % COUNT] = sums[i % COUNT] + loaded[i];
      }
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        const u32 token = token_at(index + i * stride);
        const float4 sum = sums[i] + bias;
        const uint2 rounded = {round_pair<Element>(sum.x, sum.y), round_pair<Element>(sum.z, sum.w)};
        char* to = row_address(out, token, args.gemm().out_stride);
        if (args.split_k < 4 && args.gemm().n % 4 == 0) store_if(token < args.tokens(), to, rounded);
        else store_singly<4>(token < args.tokens(), live, to, rounded);
      }
    }
    __syncwarp();
  }
};

// The end of the consumers of a cluster that holds one tile.
DEV void add_partials_in_cluster(const DenseArgs& args) {
  release_to_cluster(), cluster_arrive();
  // Adjacent warps' worth of sums go to different blocks, so that all of them share even a small tile.
  const u32 thread = (threadIdx.x / 32 * args.cluster + blockIdx.x % args.cluster) * 32 + threadIdx.x % 32;
  PartialAdder adder(args, blockIdx.x / args.cluster, thread, args.cluster * CONSUMER_THREADS);
  const float4 bias = args.bias_from(adder.first_row);
  __syncwarp();
  cluster_wait();
  adder.run<1, 8>(args, bias, args.cluster, [](int block) { return (const float4*)peer_shared(block); });
  cluster_arrive(), cluster_wait();  // a block's shared memory must outlive its readers
}
