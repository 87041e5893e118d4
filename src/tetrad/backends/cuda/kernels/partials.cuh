// A dense GEMM's arguments, and the FP32 sums that its blocks exchange when they share a tile's K.
//
// A block's sums for a tile are float4 [8 tokens][token parity][thread], for the 256 threads of a whole tile or the 128
// that end up with a split one. They lie in the block's shared memory if the tile is one cluster's. Otherwise block b's
// sums for tile t are slot b + t of `partials`. Either way they are added in the order of the blocks.
#pragma once
#include "epilogue.cuh"

struct DenseArgs {
  GemmArgs gemm;  // of one GEMM, with no plan and no sorted ids
  const void* bias;
  float4* partials;
  int wide_bias;  // FP32, not the activations' type
  u32 width;      // of a chunk
  u32 split;
  u32 steps;  // stages in a tile
  u32 chunk_tiles, tiles;
  u32 share;  // stages per block; 0: whole tiles
  u32 period, cluster;

  DEV const Gemm& matrix() const { return gemm.gemms[0]; }
  DEV int tile_threads() const { return split == 1 ? 256 : 128; }
  DEV int slot_size() const { return width / 4 * tile_threads(); }

  DEV float4 bias_of(int first) const {
    auto of = [&](int row) {
      if (!bias || row >= matrix().n) return 0.f;
      return wide_bias ? ((const float*)bias)[row] : widen<FP16>(((const u16*)bias)[row], 0);
    };
    return {of(first), of(first + 1), of(first + 2), of(first + 3)};
  }
};

DEV float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

DEV void store_partial(const Accumulators& acc, const Rows& rows, float4* slot, int threads, int width) {
  const Factors factors = rows.factors();
#pragma unroll
  for (int j = 0; j < WIDTHS; ++j) {
    if (j * 8 == width) break;
#pragma unroll
    for (int t = 0; t < 2; ++t) slot[(j * 2 + t) * threads + threadIdx.x] = rows.results(acc, factors, j * 4 + t);
  }
}

// One thread's part of adding up a tile: every `stride`-th sum from `index` on. Those all have the same rows.
struct Summer {
  u32 index, stride, size, row, live, first_token;
  char* out;

  DEV Summer(const DenseArgs& args, u32 tile, u32 index, u32 stride) : index(index), stride(stride) {
    const u32 thread = index & args.tile_threads() - 1, slab = tile % args.chunk_tiles * tile_slabs(args.split);
    row = slab / 2 * PANEL_ROWS + thread / 4 * 4, live = Rows::live_from(row, args.matrix(), slab, args.split);
    first_token = tile / args.chunk_tiles * args.width + thread % 4 * 2;
    size = live ? args.slot_size() : 0;
    out = args.matrix().out + row * 2;
  }

  // slot(i) is the sums of the tile's i-th block. COUNT * IN_FLIGHT loads are issued together.
  template <int COUNT, int IN_FLIGHT, class Slot>
  DEV void run(const DenseArgs& args, float4 bias, int parts, Slot slot) {
    auto token = [&](u32 at) {
      const u32 line = at >> (args.split == 1 ? 8 : 7);
      return at < size ? first_token + line / 2 * 8 + line % 2 : ~0u;
    };
    for (; index < size; index += COUNT * stride) {
      float4 sums[COUNT] = {};
      for (int base = 0; base < parts; base += IN_FLIGHT) {
        float4 loaded[IN_FLIGHT * COUNT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT * COUNT; ++i) {
          const u32 part = base + i / COUNT, at = index + i % COUNT * stride;
          loaded[i] = part < parts && token(at) < args.gemm.routes ? slot(part)[at] : float4{};
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT * COUNT; ++i) sums[i % COUNT] = sums[i % COUNT] + loaded[i];
      }
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        const u32 to_row = token(index + i * stride);
        const float4 sum = sums[i] + bias;
        const uint2 rounded = {round_pair<FP16>(sum.x, sum.y), round_pair<FP16>(sum.z, sum.w)};
        char* to = row_address(out, to_row, args.matrix().out_stride);
        if (args.split < 4 && args.matrix().n % 4 == 0) store_if(to_row < args.gemm.routes, to, rounded);
        else store_singly<4>(to_row < args.gemm.routes, live, to, rounded);
      }
    }
    __syncwarp();
  }
};

// The end of the consumers of a cluster that holds one tile.
DEV void sum_in_cluster(const DenseArgs& args) {
  release_to_cluster(), cluster_arrive();
  // Adjacent warps' worth of sums go to different blocks, so that all of them share even a small tile.
  const u32 thread = (threadIdx.x / 32 * args.cluster + blockIdx.x % args.cluster) * 32 + threadIdx.x % 32;
  Summer summer(args, blockIdx.x / args.cluster, thread, args.cluster * CONSUMER_THREADS);
  const float4 bias = args.bias_of(summer.row);
  __syncwarp();
  cluster_wait();
  summer.run<1, 8>(args, bias, args.cluster, [](int part) { return (const float4*)peer_shared(part); });
  cluster_arrive(), cluster_wait();  // a block's shared memory must outlive its readers
}

constexpr int SUM_THREADS = 256;

// The kernel that follows if shares cross the tiles' edges. Each tile has the same number of its blocks.
extern "C" __global__ void __launch_bounds__(SUM_THREADS) sum_partials(const __grid_constant__ DenseArgs args) {
  start_next_kernel();
  const u32 blocks = gridDim.x / args.tiles;
  const u32 tile = blockIdx.x / blocks, steps = args.steps, first = tile * steps / args.share;
  Summer summer(args, tile, blockIdx.x % blocks * SUM_THREADS + threadIdx.x, blocks * SUM_THREADS);
  const int parts = ((tile + 1) * steps - 1) / args.share - first + 1;
  const float4* slots = args.partials + (u64)(first + tile) * args.slot_size();
  wait_for_previous_kernel();
  summer.run<2, 4>(args, args.bias_of(summer.row), parts, [&](int part) { return slots + part * args.slot_size(); });
}
