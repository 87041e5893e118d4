// How a warp copies a step's operands into a stage of its ring.
//
// Four warps interleave their stages so that the weights look like one subtile, which is what a decoder reads:
//
//     stage    │ a subtile, of which each warp fills and reads one quarter │ each warp's lines of x, by route │
#pragma once
#include "ptx/copies.cuh"
#include "ptx/copy_groups.cuh"
#include "ptx/global.cuh"
#include "ptx/threads.cuh"
#include "strips/strip.cuh"

constexpr u32 X_TILE_BYTES = SUBTILE_COLUMNS * Input::VALUE_BYTES;
constexpr u32 X_LINE_BYTES = X_TILE_BYTES + 16;  // the rest keeps lines in different banks

// The same value, but out of the compiler's sight. To save a register, it would work that out again in every step.
DEV u32 kept(u32 value) { return HAS_SPARE_REGISTERS ? __shfl_sync(ALL_LANES, value, threadIdx.x) : value; }

template <class Format>
DEV u32 lines_start(const StripArgs& args, const Share& share) {
  return SUBTILE_BYTES<Format> + share.warp % 4 * args.memory.lines_bytes;
}

template <class Format>
class WeightLoader {
  static constexpr u32 SUBTILE = SUBTILE_BYTES<Format>, K_TILE = 2 * SUBTILE, HALF = PLANE_BYTES / 2;
  static constexpr u32 CODE_BYTES = HALF / 4;  // these three are a strip's
  static constexpr u32 SCALE_BYTES = STRIP_QUADS * Format::QUAD_SCALE_BYTES;
  static constexpr u32 ORIGIN_BYTES = STRIP_QUADS * Format::QUAD_ORIGIN_BYTES;

  // A lane's bytes in that quarter of the subtile at `start`. Each half of a plane of codes, the scales and the origins
  // are ordered by quad.
  DEV static SubtileOffsets of_lane(u32 start, u32 quarter) {
    const u32 lane = threadIdx.x % 32, scales = start + SUBTILE_CODE_BYTES<Format>, origins = scales + 4 * SCALE_BYTES;
    return {.codes = kept(start + quarter * CODE_BYTES + lane * 16),
            .scales = SCALE_BYTES ? kept(scales + quarter * SCALE_BYTES + lane * 16) : 0,
            .origins = ORIGIN_BYTES ? kept(origins + quarter * ORIGIN_BYTES + lane * 8) : 0};
  }

  DEV static u32 first_subtile(const StripArgs& args, const Share& share) {
    return ((share.strip.panel() * args.k_tiles + share.first_k_tile) * 2 + share.strip.slab()) * SUBTILE;
  }

  const char *codes, *scales, *origins;

 public:
  const SubtileOffsets to, from;  // in a stage, and for the first step in an expert

  DEV WeightLoader(const StripArgs& args, const Share& share)
      : to(of_lane(0, share.warp % 4)), from(of_lane(first_subtile(args, share), share.strip.quarter())) {}

  DEV void enter(const char* expert) {
    codes = expert + from.codes, scales = expert + from.scales, origins = expert + from.origins;
  }

  // Into L2. That is safe while an earlier kernel may still be writing them.
  DEV void prefetch_first(u32 steps) const {
    constexpr u32 CODE_LINES = 8 * PLANES<Format>, LINES = CODE_LINES + (SCALE_BYTES > 0), AT_ONCE = 32 / LINES;
    const u32 lane = threadIdx.x % 32, line = lane % LINES;
    const char* at = (line < CODE_LINES ? codes + line / 4 * HALF + line % 4 * 128 : scales) - lane * 16;
#pragma unroll 1
    for (u32 first = 0; first < steps; first += AT_ONCE)
      if (const u32 step = first + lane / LINES; lane < AT_ONCE * LINES && step < steps) prefetch(at + step * K_TILE);
  }

  // With no cache policy: where part of the target is uniform, ptxas 13.0 makes an illegal instruction of such a copy.
  DEV void request(u32 stage, u32 step) const {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (u32 i = 0; i < 2 * PLANES<Format>; ++i)
      copy_16(stage + to.codes + i * HALF, codes + step * K_TILE + i * HALF, false);
    if constexpr (SCALE_BYTES > 0)
      if (lane < SCALE_BYTES / 16) copy_16(stage + to.scales, scales + step * K_TILE, false);
    if constexpr (ORIGIN_BYTES > 0)
      if (lane < ORIGIN_BYTES / 8) copy_cached<8>(stage + to.origins, origins + step * K_TILE);
  }

  // Steps count from the new place.
  DEV void advance(u32 steps) { codes += steps * K_TILE, scales += steps * K_TILE, origins += steps * K_TILE; }
};

// The lanes are shared out among a bundle's lines, so each has one row of x to follow.
template <class Format>
class TokenLoader {
  static constexpr u32 LINE_LANES = 32 / MAX_BUNDLE_WIDTH, COPY_BYTES = LINE_LANES * 16;

  const u32 byte = threadIdx.x % LINE_LANES * 16, first_byte, to;  // in a line, a row and a stage
  const int row_bytes;
  const char* from;
  int left;  // bytes of the row from there on. A converted row has whole k-tiles.
  bool has_row;

 public:
  DEV static u32 column() { return threadIdx.x % 32 / LINE_LANES; }

  DEV TokenLoader(const StripArgs& args, const Share& share)
      : first_byte(kept(share.first_k_tile * X_TILE_BYTES + byte)),
        to(kept(lines_start<Format>(args, share) + column() * X_LINE_BYTES + byte)),
        row_bytes(args.gemm.k * Input::VALUE_BYTES) {}

  DEV void enter(const char* row, bool exists) {
    from = row + first_byte, left = row_bytes - first_byte, has_row = exists;
  }

  DEV void request(u32 stage, u32 step) const {
#pragma unroll
    for (int i = 0; i < X_TILE_BYTES; i += COPY_BYTES) {
      const int at = step * X_TILE_BYTES + i;
      if (has_row) copy_cached<16>(stage + to + i, from + at, !Input::CONVERTED && at >= left);
    }
  }

  DEV void advance(u32 steps) { from += steps * X_TILE_BYTES, left -= steps * X_TILE_BYTES; }
};
