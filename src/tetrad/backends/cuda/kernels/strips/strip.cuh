// How the kernels for a few tokens cut their work.
//
// A *strip* is the 16 rows of a slab that one warp holds. A *bundle* is a few routes of one expert: the tokens of one
// mma.sync. A *step* multiplies one k-tile of a strip by one bundle. A block has some adjacent strips. Each strip's
// steps are dealt out in equal *parts* to some of its warps, whose sums then meet in shared memory.
//
// These kernels last microseconds, so each instruction before their first load counts. The host does the divisions.
#pragma once
#include "pipeline/work.cuh"
#include "routing/top_k.cuh"

constexpr u32 STRIP_QUADS = 8;  // each has an even row and the odd one after it
constexpr int MAX_STRIP_THREADS = 1024;

// Exact while the dividend times the divisor is below 2^31.
struct Divisor {
  u32 value, reciprocal;  // 2^31 / value, rounded up

  DEV u32 into(u32 dividend) const { return __umulhi(2 * dividend, reciprocal); }
};

// Bytes of dynamic shared memory. loaders.cuh and block_sums.cuh draw them.
struct StripMemory { u32 own_bytes, stage_bytes, ring_bytes, sums_start; };

struct StripArgs {
  Gemm gemm;
  TopKIds routing;              // for a layer
  const float* router_weights;  // for its down
  const void* bias;             // for a dense GEMM; may be null
  u64 body_bytes;               // of an expert: where its row scales start
  int bias_is_fp32;
  u32 tokens;
  u32 width;        // routes in a bundle, at most. In a layer it is a power of two.
  u32 strip_shift;  // a block has 2^strip_shift strips, and at most a panel's 8
  Divisor routes, routes_per_row, top_k, k_tiles, parts;
  StripMemory memory;
  ActivationConstants constants;
};

struct __align__(16) Bundle {
  unsigned char routes[8];
  u32 count;
  u32 expert;
};

// Strips are numbered so that two of them make 32 adjacent rows.
struct Strip {
  u32 number;

  DEV u32 panel() const { return number / 8; }
  DEV u32 slab() const { return number % 2; }
  DEV u32 quarter() const { return number / 2 % 4; }  // of the slab's quads
  DEV u32 first_of_32_rows() const { return number / 2 * 32; }
  DEV u32 even_row(u32 quad) const { return first_of_32_rows() + quad * 4 + slab() * 2; }
};

// A warp's share of its block's work.
struct Share {
  const u32 warp = uniform(threadIdx.x / 32);
  Strip strip;
  u32 first_step, steps;

  DEV Share(const StripArgs& args, u32 block, u32 all_steps) {
    const u32 part = warp >> args.strip_shift;
    strip = {(block - part << args.strip_shift) + warp};
    first_step = args.parts.into(all_steps * part);
    steps = args.parts.into(all_steps * (part + 1)) - first_step;
  }
};
