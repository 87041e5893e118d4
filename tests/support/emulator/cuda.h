// Just enough of CUDA to run the kernels' own source on a CPU. Threads are fibers; blocks run one after another,
// which also proves that no block needs another to be resident.
#pragma once
#include <string.h>
#include <ucontext.h>

// The C++ library's headers would take as long to compile as a kernel.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <math.h>

#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define OFFSET_OF __builtin_offsetof

#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(8) int2 { int x, y; };
struct alignas(8) float2 { float x, y; };
static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class T> T min(T a, T b) { return b < a ? b : a; }

namespace emulator {

// Where a fiber goes on. swapcontext would do, but it makes a system call at every switch.
struct Place { void* words[5]; };
[[gnu::noinline]] static void jump(Place& to) { __builtin_longjmp(to.words, 1); }
[[gnu::noinline]] static void hand_over(Place& from, Place& to) { if (!__builtin_setjmp(from.words)) jump(to); }

struct Fiber {
  Place place;
  const unsigned char* watched;  // blocked while *watched == unwanted
  unsigned char unwanted;
  bool done;
};

static Fiber fibers[1024];
static char stacks[1024][32768];
static Place scheduler, starts[1024];
static void (*kernel)();
alignas(1024) static char shared[227 * 1024], ended[132][sizeof(shared)];
static unsigned cluster;

static void block_while(const unsigned char& watched, unsigned char unwanted) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.watched = &watched, fiber.unwanted = unwanted;
  if (watched == unwanted) hand_over(fiber.place, scheduler);
  fiber.watched = nullptr;
}

struct Meeting {
  unsigned arrived = 0;
  unsigned char round = 0;

  void join(unsigned threads) {
    if (++arrived == threads) arrived = 0, ++round;
    else block_while(round, round);
  }
};

static Meeting of_block, named, of_warp[32];

// Every lane's value.
template <class T> const T* exchange(const T& mine) {
  static T values[32][2][32];
  Meeting& meeting = of_warp[threadIdx.x / 32];
  T* all = values[threadIdx.x / 32][meeting.round % 2];
  all[threadIdx.x % 32] = mine;
  meeting.join(32);
  return all;
}

// A thread's start, on its own stack. It is made once, and serves every block.
static Place start_of(unsigned thread) {
  if (!starts[thread].words[0]) {
    static ucontext_t context, caller;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stacks[thread], .ss_size = sizeof(stacks[thread])};
    threadIdx.x = thread;
    makecontext(&context, [] {
      if (!__builtin_setjmp(starts[threadIdx.x].words)) setcontext(&caller);
      kernel(), fibers[threadIdx.x].done = true, jump(scheduler);
    }, 0);
    swapcontext(&caller, &context);
  }
  return starts[thread];
}

// Returns false on a deadlock. Threads take turns in an order that `seed` varies.
static bool run(unsigned blocks, unsigned threads, unsigned together, unsigned seed, void (*body)()) {
  kernel = body, cluster = together, gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
    if (blockIdx.x == blocks - 1) memset(shared, 0xff, sizeof(shared));
    of_block = named = {};
    for (Meeting& meeting : of_warp) meeting = {};
    for (unsigned i = 0; i < threads; ++i) fibers[i] = {start_of(i)};
    for (unsigned left = threads; left;) {
      bool stuck = true;
      for (unsigned first = 0; first < threads; first += 32) {
        const bool resting = (seed = seed * 1664525 + 1013904223) >> 30 == 0;
        for (unsigned i = first; i < first + 32; ++i) {
          Fiber& fiber = fibers[i];
          if (fiber.done || (fiber.watched && *fiber.watched == fiber.unwanted)) continue;
          stuck = false;
          if (resting) break;
          threadIdx.x = i;
          hand_over(scheduler, fiber.place);
          left -= fiber.done;
        }
      }
      if (stuck) return false;
    }
    if (cluster > 1) memcpy(ended[blockIdx.x], shared, sizeof(shared));
  }
  return true;
}

}  // namespace emulator

inline void __threadfence() {}
inline void __syncthreads() { emulator::of_block.join(blockDim.x); }
inline void __syncwarp() { emulator::exchange(0); }
template <class T> T __shfl_sync(unsigned, T value, int lane) { return emulator::exchange(value)[lane & 31]; }
inline int __shfl_up_sync(unsigned, int value, int by) { return emulator::exchange(value)[max((int)threadIdx.x % 32 - by, 0)]; }

inline unsigned lanes_holding(const int* all, int value) {
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(all[lane] == value) << lane;
  return lanes;
}
inline unsigned __match_any_sync(unsigned, int value) { return lanes_holding(emulator::exchange(value), value); }
inline unsigned __ballot_sync(unsigned, bool value) { return lanes_holding(emulator::exchange<int>(value), 1); }
inline bool __any_sync(unsigned lanes, bool value) { return __ballot_sync(lanes, value); }

inline int __reduce_add_sync(unsigned, int value) {
  const int* all = emulator::exchange(value);
  int sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += all[lane];
  return sum;
}

template <class T> T reduce(T value, T (*pick)(T, T)) {
  const T* all = emulator::exchange(value);
  for (int lane = 0; lane < 32; ++lane) value = pick(value, all[lane]);
  return value;
}
template <class T> T __reduce_max_sync(unsigned, T value) { return reduce<T>(value, max); }
template <class T> T __reduce_min_sync(unsigned, T value) { return reduce<T>(value, min); }

inline int atomicAdd(int* at, int value) { return (*at += value) - value; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __vmaxu2(unsigned a, unsigned b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }
inline int __clz(unsigned bits) { return __builtin_clz(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, int by) { return high << by | low >> 32 - by; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= ((picks >> i * 4 & 4 ? high : low) >> (picks >> i * 4 & 3) * 8 & 0xff) << i * 8;
  return result;
}
template <class T> T __ldcs(const T* at) { return *at; }
