// Ranking floats within a warp. Ties go to the lowest index, and NaN comes after every number.
#pragma once
#include "common/warp.cuh"

// An integer that is larger for a better merit, so that one instruction finds the warp's best.
using Key = u32;
constexpr Key EXCLUDED = 0, NAN_KEY = 1;  // the keys of all numbers are larger
constexpr u32 FP32_SIGN = 1u << 31;

DEV Key key_of(float merit) {
  const u32 bits = __float_as_uint(merit);
  if (merit != merit) return NAN_KEY;
  return merit < 0 ? ~bits : bits | FP32_SIGN;  // -0 ties with +0
}

// NAN_KEY gives a NaN.
DEV float merit_of(Key key) { return __uint_as_float(key & FP32_SIGN ? key ^ FP32_SIGN : ~key); }

struct Best { Key key; int at; };

// Of keys[start] up to keys[end], without keys[except]. If `start` is 0, lane i reads only keys i, i + 32, ...
DEV Best best_of(const Key* keys, int start, int end, int except = -1) {
  Best own = {.key = EXCLUDED, .at = end};
#pragma unroll 4
  for (int at = start + threadIdx.x % 32; at < end; at += 32)
    if (const Key key = keys[at]; key > own.key && at != except) own = {key, at};
  const Key best = __reduce_max_sync(ALL_LANES, own.key);
  return {best, __reduce_min_sync(ALL_LANES, own.key == best ? own.at : end)};
}
