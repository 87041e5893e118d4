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

struct __align__(8) Best {
  Key key;
  int at;

  DEV bool beats(const Best& other) const { return key > other.key || (key == other.key && at < other.at); }
};

// Of keys[start + lane], keys[start + lane + 32], ... up to keys[end], without keys[except].
DEV Best best_of_lane(const Key* keys, int start, int end, int except = -1) {
  Best own = {.key = EXCLUDED, .at = end};
#pragma unroll 1
  for (int first = start + threadIdx.x % 32; first < end; first += 4 * 32) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = first + i * 32;
      if (const Key key = at < end && at != except ? keys[at] : EXCLUDED; key > own.key) own = {key, at};
    }
  }
  return own;
}

// Of all lanes' keys.
DEV Best best_of(const Key* keys, int start, int end, int except = -1) {
  const Best own = best_of_lane(keys, start, end, except);
  const Key best = __reduce_max_sync(ALL_LANES, own.key);
  return {best, __reduce_min_sync(ALL_LANES, own.key == best ? own.at : end)};
}
