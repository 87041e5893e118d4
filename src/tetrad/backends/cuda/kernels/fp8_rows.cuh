// Rows of activations to FP8. tetrad/inputs.py defines the values.
//
// A quantized row is whole pieces of 128 codes, and then a cache line that starts with its FP32 scale. Within a piece,
// the columns are in the order in which multiply.cuh's threads hold the weights:
//
//     code 32 * step + 16 * i + 4 * lane + 2 * k8 + pair
//     is column 64 * (lane / 2) + 16 * step + 8 * k8 + 4 * (lane % 2) + 2 * (i ^ lane / 2) + pair,
//     or with TABLES, 32 * lane + 8 * step + 4 * i + 2 * k8 + pair
#pragma once
#include "plan.cuh"

DEV u32 row_scale_offset(int k) { return ceil_div(k, 128) * 128; }

// THREADS threads share a row of k columns. Each holds up to STEPS steps of it, and reads any others twice.
// read(column) gives 8 values, and largest_of(value) the largest that any of those threads has.
template <bool HALF, int THREADS, int STEPS, class Read, class Largest>
DEV void quantize_row(char* out, int k, Read read, Largest largest_of) {
  const int thread = threadIdx.x % THREADS, steps = row_scale_offset(k) / 32;
  uint4 held[STEPS][4];  // [step][lane / 2 * 2 + k8], or with TABLES [step][lane]
  auto hold = [&](int first) {
#pragma unroll
    for (int i = 0; i < STEPS * 4; ++i) {
      const int step = first + i / 4 * THREADS;
      const int within = TABLES ? step % 4 * 8 + i % 4 * 32 : step % 4 * 16 + i % 4 / 2 * 64 + i % 2 * 8;
      const int column = step / 4 * 128 + within;
      held[i / 4][i % 4] = column < k ? read(column) : uint4{};
    }
  };

  u32 largest = 0;  // compared as integers, among which a NaN is above everything
  int first = thread;
  for (;; first += THREADS * STEPS) {
    hold(first);
#pragma unroll
    for (int i = 0; i < STEPS * 16; ++i) largest = __vmaxu2(largest, word(held[i / 16][i / 4 % 4], i % 4) & 0x7fff7fff);
    if (first + THREADS * STEPS >= steps) break;
  }
  largest = largest_of(max(largest >> 16, largest & 0xffff));
  const u32 exponent = max(__float_as_uint(widen<HALF>(largest, 0)) >> 23, 27u);  // biased; at least 2^-100's
  const float multiplier = __uint_as_float(261 - exponent << 23);
  if (thread == 0 && k > 0) *(uint4*)(out + steps * 32) = {exponent < 255 ? exponent - 7 << 23 : ~0u};

  for (;; hold(first)) {
#pragma unroll
    for (int i = 0; i < STEPS * 2; ++i) {
      auto codes = [&](int lane) {
        auto pair = [&](int k8) {
          const u32 values = TABLES ? word(held[i / 2][lane], i % 2 * 2 + k8)
                                    : word(held[i / 2][lane / 2 * 2 + k8], lane % 2 * 2 + (i % 2 ^ lane / 2));
          return round_to_e4m3(widen<HALF>(values, 0) * multiplier, widen<HALF>(values, 1) * multiplier);
        };
        return join_pairs(pair(0), pair(1));
      };
      const int step = first + i / 2 * THREADS;
      if (step < steps) ((uint4*)out)[step * 2 + i % 2] = {codes(0), codes(1), codes(2), codes(3)};
    }
    if ((first -= THREADS * STEPS) < 0) break;
  }
}

// The largest among each LANES adjacent lanes.
template <int LANES>
DEV u32 largest_of_lanes(u32 value) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2)
    value = max(value, __shfl_sync(ALL_LANES, value, threadIdx.x ^ distance));
  return value;
}
