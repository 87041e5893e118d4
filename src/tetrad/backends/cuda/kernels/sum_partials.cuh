// The kernel that follows a dense GEMM whose shares cross the tiles' edges. Each tile gets as many of its blocks.
#pragma once
#include "epilogue/partial_sums.cuh"

constexpr int SUM_THREADS = 256;

extern "C" __global__ void __launch_bounds__(SUM_THREADS) tetrad_sum_partials(const __grid_constant__ DenseArgs args) {
  start_next_kernel();
  const u32 tile_blocks = gridDim.x / args.tiles;
  const u32 tile = blockIdx.x / tile_blocks, stages = args.tile_stages;
  const u32 first = tile * stages / args.share;  // of the GEMM's blocks that had a share of this tile
  PartialAdder adder(args, tile, blockIdx.x % tile_blocks * SUM_THREADS + threadIdx.x, tile_blocks * SUM_THREADS);
  const int shares = ((tile + 1) * stages - 1) / args.share - first + 1;
  const float4* partials = args.partials + (u64)(first + tile) * partial_size(args);
  wait_for_previous_kernel();
  adder.run<2, 4>(args, args.bias_from(adder.first_row), shares,
                  [&](int block) { return partials + block * partial_size(args); });
}
