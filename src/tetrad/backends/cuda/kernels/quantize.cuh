// The kernel that quantizes x to FP8 ahead of a GEMM: each row once, by one block.
// TABLE_ORDER, from programs.py, says which order of columns the weights want.
#pragma once
#include "common/warp.cuh"
#include "inputs/fp8.cuh"
#include "ptx/global.cuh"
#include "ptx/threads.cuh"

constexpr int QUANTIZE_THREADS = 256;

// The previous kernel: anyone's; a routing kernel, which this one may run beside; or the gate_up that writes its x.
enum Follows { ANY_KERNEL, PLAN, GATE_UP };

// The rows are `runs` runs of `capacity`. The grid is a multiple of `runs`.
struct QuantizeArgs {
  const char* x;
  char* out;
  const int* counts;       // the live rows of each run; null: all
  const float* x_scales;   // if not null, x is E4M3 with a scale for each 128 columns
  u64 x_scale_strides[3];  // by run, row and 128 columns
  u32 x_stride, out_stride;
  int k, runs, capacity;
  Follows follows;
};

template <class Element>
DEV void quantize_rows(const QuantizeArgs& args) {
  __shared__ u32 of_warp[QUANTIZE_THREADS / 32];
  if (args.follows == ANY_KERNEL) wait_for_previous_kernel();
  start_next_kernel();
  if (args.follows == GATE_UP) wait_for_previous_kernel();
  const int run = blockIdx.x % args.runs, count = args.counts ? min(args.counts[run], args.capacity) : args.capacity;
  auto largest_of_block = [&](u32 value) {
    value = largest_of_lanes<32>(value);
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return largest_of_lanes<QUANTIZE_THREADS / 32>(of_warp[threadIdx.x % (QUANTIZE_THREADS / 32)]);
  };
  for (int row = blockIdx.x / args.runs; row < count; row += gridDim.x / args.runs) {
    const char* x = row_address(args.x, run * args.capacity + row, args.x_stride);
    char* out = row_address(args.out, run * args.capacity + row, args.out_stride);
    auto plain = [&](int column) { return *(const uint4*)(x + column * 2); };
    auto scaled = [&](int column) {
      const auto [by_run, by_row, by_columns] = args.x_scale_strides;
      const float scale = args.x_scales[run * by_run + row * by_row + column / 128 * by_columns];
      const uint2 codes = *(const uint2*)(x + column);
      auto pair = [&](int i) {
        const u32 values = widen_e4m3((i < 2 ? codes.x : codes.y) >> i % 2 * 16);
        return round_pair<Element>(widen<F16>(values, 0) * scale, widen<F16>(values, 1) * scale);
      };
      return uint4{pair(0), pair(1), pair(2), pair(3)};
    };
    auto convert = [&](auto read) {
      Fp8Input::convert_row<Element, TABLE_ORDER, QUANTIZE_THREADS, 1>(out, args.k, read, largest_of_block);
    };
    if (args.x_scales) convert(scaled);
    else convert(plain);
  }
  if (blockIdx.x == 0) wait_for_previous_kernel();  // so that the GEMM, which waits for this kernel, also gets its plan
}

extern "C" __global__ void __launch_bounds__(QUANTIZE_THREADS, 5) tetrad_quantize_bf16(const QuantizeArgs args) {
  quantize_rows<Bf16>(args);
}

extern "C" __global__ void __launch_bounds__(QUANTIZE_THREADS, 5) tetrad_quantize_f16(const QuantizeArgs args) {
  quantize_rows<F16>(args);
}
