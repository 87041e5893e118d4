// Stands in for every header of kernels/ptx/. Asynchronous instructions complete at once, so this
// checks indexing and barrier protocols, but not fences or waits for wgmma.
#pragma once
#include "common/types.cuh"

DEV char* dynamic_shared() { return emulator::shared; }
DEV u32 shared_address(const void* pointer) { return (const char*)pointer - emulator::shared; }
template <int BYTES> DEV uint4 load_shared(u32 at) {
  if (at % BYTES) __builtin_trap();
  uint4 v = {};
  memcpy(&v, emulator::shared + at, BYTES);
  return v;
}

DEV uint4 load_matrices(u32 at) {
  const u32* rows = emulator::exchange(at) + threadIdx.x % 32 / 4;
  auto mine = [&](int matrix) { return load_shared<4>(rows[matrix * 8] + threadIdx.x % 4 * 4).x; };
  return {mine(0), mine(1), mine(2), mine(3)};
}

DEV uint4 load_two_matrices(u32 at) { return load_matrices(emulator::exchange(at)[threadIdx.x % 16]); }

struct Barrier {
  unsigned char phase, arrivals, pending;
  int bytes;
};

DEV void update(u64& word, int arrivals, int bytes) {
  Barrier& barrier = (Barrier&)word;
  barrier.pending -= arrivals, barrier.bytes += bytes;
  if (!barrier.pending && !barrier.bytes) barrier.phase ^= 1, barrier.pending = barrier.arrivals;
}

DEV void barrier_init(u64& word, unsigned char arrivals) { (Barrier&)word = {0, arrivals, arrivals, 0}; }
DEV void barrier_arrive_expecting(u64& word, u32 bytes) { update(word, 1, bytes); }
DEV void barrier_arrive_after_copies(u64& word) { update(word, 1, 0); }
DEV void barrier_wait(u64& word, u32 parity) { emulator::block_while(((Barrier&)word).phase, parity); }
DEV void barrier_arrive(u64& word) { update(word, 1, 0); }
DEV int lane_index() { return threadIdx.x % 32; }
DEV bool elect_lane() { return threadIdx.x % 32 == 0; }
template <int THREADS> DEV void sync_threads_named() { emulator::named.join(THREADS); }

DEV void copy_bulk(u32 to, const void* from, u32 bytes, u64& word, u64) {
  if ((to | (u64)from | bytes) % 16) __builtin_trap();
  memcpy(emulator::shared + to, from, bytes);
  update(word, 0, -(int)bytes);
}
DEV void copy_16(u32 to, const void* from, bool zeros) {
  *(uint4*)(emulator::shared + to) = zeros ? uint4{} : *(const uint4*)from;
}
DEV void copy_16_if(bool wanted, u32 to, const void* from, u64) {
  if (wanted) copy_16(to, from, false);
}
template <int BYTES> DEV void copy_cached(u32 to, const void* from, bool zeros = false) {
  if ((to | (u64)from) % BYTES) __builtin_trap();
  zeros ? memset(emulator::shared + to, 0, BYTES) : memcpy(emulator::shared + to, from, BYTES);
}
DEV void end_copy_group() {}
template <int> DEV void wait_for_copy_groups() {}
template <class T> DEV void store_if(bool wanted, void* at, T value) {
  if (wanted) *(T*)at = value;
}
template <int BYTES> DEV uint4 load_global(const char* at) {
  if ((u64)at % BYTES) __builtin_trap();
  uint4 v = {};
  memcpy(&v, at, BYTES);
  return v;
}
template <class Byte> DEV Byte* row_address(Byte* base, u32 row, u32 stride) { return base + (u64)row * stride; }
DEV int load_acquire(const int* at) { return *at; }
DEV void add_release(int* at, int value) { *at += value; }

DEV u64 policy_evict_first() { return 0; }
DEV u64 policy_evict_normal() { return 0; }
// A grid of clusters is run twice. Blocks read what their peers' shared memory held when those last ended.
DEV const char* peer_shared(int rank) {
  return emulator::ended[blockIdx.x / emulator::cluster * emulator::cluster + rank];
}
DEV void cluster_arrive() {}
DEV void release_to_cluster() {}
DEV void cluster_wait() { __syncwarp(); }
DEV void fence_async_proxy() {}
DEV void wait_for_copies() {}
DEV void prefetch_bulk(const void*, u32) {}
DEV void prefetch(const void*) {}
DEV void wait_for_previous_kernel() {}
DEV void start_next_kernel() {}
template <int> DEV void shrink_registers() {}
template <int> DEV void grow_registers() {}
DEV void wgmma_fence() {}
DEV void wgmma_commit() {}
template <int> DEV void wgmma_wait() {}
template <class T> DEV void pin(T&) {}

template <class T> DEV float widen(u32 pair, int which) {
  const u32 bits = pair >> which * 16 & 0xffff;
  if (SAME<T, Bf16>) return __uint_as_float(bits << 16);
  const float size = __uint_as_float((bits & 0x7fff) << 13) * 0x1p112f;
  return (bits >> 15 ? -1 : 1) * (size < 65536 ? size : size == 65536 ? INFINITY : NAN);
}

template <class T> DEV u32 round_pair(float low, float high) {
  auto round = [](float value) -> u32 {
    const u32 bits = __float_as_uint(value);
    if (value != value) return 0x7fff;
    if (SAME<T, Bf16>) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const float size = min(fabsf(value), 65536.f);
    const int binade = max(ilogbf(size), -14);
    return bits >> 31 << 15 | (binade + 14 << 10) + (int)nearbyintf(ldexpf(size, 10 - binade));
  };
  return round(low) | round(high) << 16;
}

// Exact in FP32 for the operands that the decode gives it, so it rounds once.
template <class T> DEV u32 fma_pair(u32 a, u32 b, u32 c) {
  auto half = [&](int i) { return float((double)widen<T>(a, i) * widen<T>(b, i) + widen<T>(c, i)); };
  return round_pair<T>(half(0), half(1));
}
template <class T> DEV u32 multiply_pair(u32 a, u32 b) { return fma_pair<T>(a, b, 0x80008000); }
template <class T> DEV u32 subtract_pair(u32 a, u32 b) {
  return fma_pair<T>(b, SAME<T, F16> ? 0xbc00bc00 : 0xbf80bf80, a);
}
DEV u32 mask_and_set(u32 bits, u32 mask, u32 set) { return bits & mask | set; }
DEV u32 low_twice(u32 a) { return (a & 0xffff) * 0x10001; }
DEV u32 high_twice(u32 a) { return (a >> 16) * 0x10001; }
DEV u32 high_half(u32 bits) { return bits >> 16; }
DEV u32 pick_bytes(u32 low, u32 high, u32 picks) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    const signed char byte = ((u64)high << 32 | low) >> (picks >> 4 * i & 7) * 8;
    result |= u32((picks >> 4 * i & 8 ? byte >> 7 : byte) & 0xff) << 8 * i;
  }
  return result;
}
DEV u32 join_pairs(u16 low, u16 high) { return low | (u32)high << 16; }
DEV float e4m3_value(unsigned char code) {
  return code % 128 == 127 ? NAN : widen<F16>(code / 128 << 15 | code % 128 << 7, 0) * 256;
}
DEV u32 widen_e4m3(u16 pair) { return round_pair<F16>(e4m3_value(pair), e4m3_value(pair >> 8)); }
DEV u16 round_to_e4m3(float low, float high) {
  auto round = [](float value) -> u32 {
    if (value != value) return 0x7f;
    const float size = min(fabsf(value), 448.f);
    const int binade = max(ilogbf(size), -6);
    return __float_as_uint(value) >> 31 << 7 | (binade + 6 << 3) + (int)nearbyintf(ldexpf(size, 3 - binade));
  };
  return round(low) | round(high) << 8;
}
DEV u16 round_to_e4m3(u32 pair) { return round_to_e4m3(widen<F16>(pair, 0), widen<F16>(pair, 1)); }
DEV float at_most(float a, float b) { return a > b ? b : a; }
DEV float at_least(float a, float b) { return a < b ? b : a; }
DEV float fast_exp2(float a) { return exp2f(a); }
DEV float fast_reciprocal(float a) { return 1 / a; }
DEV float fast_tanh(float a) { return tanhf(a); }

// The fragment layouts and the 128-byte swizzle are those of the PTX manual.
template <class T> constexpr bool IS_FP8 = SAME<T, E4m3> || SAME<T, E5m2>;
template <class T> constexpr int HALF_STEP = IS_FP8<T> ? 16 : 8;  // columns in 16 bytes

template <class T> DEV float element(const void* at, int index) {
  if constexpr (!IS_FP8<T>) return widen<T>(((const u16*)at)[index], 0);
  const unsigned char code = ((const unsigned char*)at)[index];
  return SAME<T, E5m2> ? widen<F16>(code << 8, 0) : e4m3_value(code);
}

template <class T> DEV float token_value(const void* at, int index) {
  return IS_FP8<T> ? element<E4m3>(at, index) : element<T>(at, index);
}

template <class T>
struct Fragment {
  float rows[2][2 * HALF_STEP<T>];

  Fragment(const u32 (&a)[4]) {
    const uint4* quad = emulator::exchange(uint4{a[0], a[1], a[2], a[3]}) + threadIdx.x % 32 / 4 * 4;
    for (int i = 0; i < 4; ++i)
      for (int k = 0, each = HALF_STEP<T> / 4; k < HALF_STEP<T>; ++k)
        rows[i % 2][i / 2 * HALF_STEP<T> + k] = element<T>(&quad[k / each].x + i, k % each);
  }
};

template <class T> void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  const auto [rows] = Fragment<T>(a);
  const uint2* b = emulator::exchange(uint2{b0, b1}) + threadIdx.x % 4 * 8;
  for (int i = 0; i < 4; ++i)
    for (int k = 0, each = HALF_STEP<T> / 4; k < 2 * HALF_STEP<T>; ++k)
      d[i] += rows[i / 2][k] * token_value<T>(&b[i % 2 * 4 + k / each % 4].x + k / HALF_STEP<T>, k % each);
}

template <class T> void wgmma_of_width(int width, float* d, const u32 (&a)[4], u64 b, bool add) {
  const int lane = threadIdx.x % 32;
  const auto [rows] = Fragment<T>(a);
  for (int i = 0; i < width / 2; ++i) {
    const int token = i / 4 * 8 + lane % 4 * 2 + i % 2;
    float sum = add ? d[i] : 0;
    for (int k8 = 0; k8 < 2; ++k8) {
      const u32 at = (b & 0x3fff) * 16 + token / 8 * (b >> 32 & 0x3fff) * 16 + token % 8 * 128 + k8 * 16;
      const char* x = emulator::shared + (at ^ (at >> 7 & 7) << 4);
      for (int k = 0; k < HALF_STEP<T>; ++k)
        sum += rows[i / 2 % 2][k8 * HALF_STEP<T> + k] * token_value<T>(x, k);
    }
    d[i] = sum;
  }
}
template <class T, int WIDTH> DEV void wgmma(float* d, const u32 (&a)[4], u64 b, bool add) {
  wgmma_of_width<T>(WIDTH, d, a, b, add);
}
