// What the lanes of a warp compute together.
#pragma once
#include "common/types.cuh"

constexpr u32 ALL_LANES = ~0u;

// Lane 0's value. The compiler then knows that all lanes agree, and can keep it in a uniform register.
DEV int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// Of this lane's value and those of the lanes below it.
DEV int warp_running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_up_sync(ALL_LANES, value, distance);
    if (threadIdx.x % 32 >= distance) value += other;
  }
  return value;
}

// The largest among each LANES adjacent lanes.
template <int LANES>
DEV u32 largest_of_lanes(u32 value) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2)
    value = max(value, __shfl_sync(ALL_LANES, value, threadIdx.x ^ distance));
  return value;
}
