// How the kernels for a few tokens cut their work.
//
// A *strip* is the 16 rows of a slab that one warp holds. A *bundle* is a few routes of one expert: the tokens of one
// mma.sync. A *step* multiplies one k-tile of a strip by one bundle. A block has some adjacent strips. Each strip's
// k-tiles are dealt out in equal *parts* to some of its warps, whose sums then meet in shared memory. A block with many
// bundles has several *teams* of those warps, which take the bundles in turn.
//
// These kernels last microseconds, and a warp has only a few steps, so every instruction around those counts.
// The host does the divisions.
#pragma once
#include "pipeline/work.cuh"
#include "routing/top_k.cuh"

constexpr u32 STRIP_QUADS = 8;  // each has an even row and the odd one after it

// A block has at most 768 threads, or 512 with 8-bit codes, whose decode needs more registers. A bound of 1024 holds
// ptxas to 64 of them, so that an SM takes 32 warps.
template <class Decoder> constexpr bool IS_LIGHT = !Decoder::BY_HALVES && !Decoder::NEEDS_MANY_REGISTERS;
constexpr bool HAS_SPARE_REGISTERS = !Input::CONVERTED && IS_LIGHT<FirstDecoder> && IS_LIGHT<SecondDecoder>;
template <class Decoder>
constexpr int MAX_STRIP_THREADS = HAS_SPARE_REGISTERS ? 1024 : Decoder::Format::CODE_BITS == 8 ? 512 : 768;
// Unless it is told that one block for each SM will do, ptxas spills in the largest decodes to fit another.
#define STRIP_LAUNCH_BOUNDS(Decoder) __launch_bounds__(MAX_STRIP_THREADS<Decoder>, MAX_STRIP_THREADS<Decoder> == 512)

// Exact while the dividend times the divisor is below 2^31.
struct Divisor {
  u32 value, reciprocal;  // 2^31 / value, rounded up

  DEV u32 into(u32 dividend) const { return __umulhi(2 * dividend, reciprocal); }
  DEV Divisor doubled() const { return {2 * value, (reciprocal + 1) / 2}; }
};

// Bytes of dynamic shared memory. loaders.cuh and block_sums.cuh draw them.
struct StripMemory { u32 lines_bytes, stage_bytes, ring_bytes, sums_start; };

struct StripArgs {
  Gemm gemm;
  TopKIds routing;              // for a layer
  const float* router_weights;  // for its down
  const void* bias;             // for a dense GEMM; may be null
  u32 body_bytes;               // of an expert: where its row scales start
  int bias_is_fp32;
  u32 tokens;
  u32 width;        // routes in a bundle, at most. In a layer it is a power of two.
  u32 strip_shift;  // a block has 2^strip_shift strips, and at most a panel's 8
  u32 k_tiles, stages;
  u32 teams, most_parts;  // for down, which trades teams for parts if it finds few bundles
  u32 prefetched_steps;   // for a dense GEMM
  Divisor routes, routes_per_row, parts;
  StripMemory memory;
  ActivationConstants constants;
};

constexpr u32 MAX_BUNDLE_WIDTH = 4;
constexpr u32 NO_ROUTE = 0xff;  // in a column that a bundle does not fill

// Strips are numbered so that two of them make 32 adjacent rows.
struct Strip {
  u32 number;

  DEV u32 panel() const { return number / 8; }
  DEV u32 slab() const { return number % 2; }
  DEV u32 quarter() const { return number / 2 % 4; }  // of the slab's quads
  DEV u32 even_row(u32 quad) const { return number / 2 * 32 + quad * 4 + slab() * 2; }
};

// A warp's share of its block's work.
struct Share {
  const u32 warp = uniform(threadIdx.x / 32);
  const Divisor parts;
  u32 strip_in_block, part, team;
  Strip strip;
  u32 first_k_tile, steps;

  DEV Share(const StripArgs& args, u32 block, Divisor parts, bool in_teams) : parts(parts) {
    const u32 of_strip = warp >> args.strip_shift;
    strip_in_block = warp - (of_strip << args.strip_shift);
    strip = {(block << args.strip_shift) + strip_in_block};
    team = in_teams ? parts.into(of_strip) : 0;
    part = of_strip - team * parts.value;
    first_k_tile = parts.into(args.k_tiles * part);
    steps = uniform(parts.into(args.k_tiles * (part + 1)) - first_k_tile);
  }
};
