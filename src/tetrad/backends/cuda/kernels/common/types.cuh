// Names and small functions that every header uses.
//
// programs.py starts each program with the chip's configuration (config.py):
//   WGMMA                the main loop may use wgmma; there are clusters, and registers can move between warps
//   BULK                 there are bulk copies, and a kernel may start before its predecessor ends: sm_90 and later
//   SHARED_BYTES         of one thread block
//   MAX_WIDTH            tokens in a tile
//   MAX_SPLIT_TOKENS     tokens in a tile, times the parts into which its K is split
#pragma once

#define DEV __device__ __forceinline__

#define CUDA_RELEASE (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__)

// For arguments.py's assertions. NVRTC has no offsetof.
#ifndef OFFSET_OF
#define OFFSET_OF(Struct, field) __INTADDR__(&((Struct*)0)->field)
#endif

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

// Floating-point types, as template arguments. The values themselves travel in words: two or four in each.
struct Bf16 { static constexpr int TOP_EXPONENT = 127; };  // of its top binade
struct F16 { static constexpr int TOP_EXPONENT = 15; };
struct E4m3 {};
struct E5m2 {};

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

constexpr int FP32_BIAS = 127, FP32_MANTISSA_BITS = 23;

DEV float power_of_two(int exponent) { return __uint_as_float(u32(FP32_BIAS + exponent) << FP32_MANTISSA_BITS); }

// For constants: these 16 bits in both halves of a word.
DEV constexpr u32 in_both_halves(u32 bits) { return bits * 0x10001; }

DEV constexpr int ceil_div(int a, int b) { return (int)(((u32)a + b - 1) / b); }

DEV u32 word(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

DEV u32 byte_of(u32 bits, int i) { return __byte_perm(bits, 0, 0x4440 + i); }

DEV u32 rotate_left(u32 bits, int by) { return __funnelshift_l(bits, bits, by); }
