// How a warp copies a step's operands into a stage of its ring.
//
// Four warps interleave their stages so that the weights look like one subtile, which is what a decoder reads:
//
//     stage    │ a subtile, of which each warp fills and reads one quarter │ each warp's own bytes │
//     own      │ row scales │ bias │ a line of x for each route of the bundle │
#pragma once
#include "ptx/copies.cuh"
#include "ptx/copy_groups.cuh"
#include "ptx/global.cuh"
#include "ptx/threads.cuh"
#include "strips/strip.cuh"

constexpr u32 OWN_BIAS_START = 64, OWN_X_START = OWN_BIAS_START + 128;  // both for the 32 rows that a strip spans
constexpr u32 X_TILE_BYTES = SUBTILE_COLUMNS * Input::VALUE_BYTES;
constexpr u32 X_LINE_BYTES = X_TILE_BYTES + 16;  // the rest keeps lines in different banks

// Keeps the compiler from working a value out again in every step.
DEV u32 kept(u32 value) { return pin(value), value; }

template <class Format>
DEV u32 own_start(const StripArgs& args, const Share& share) {
  return SUBTILE_BYTES<Format> + share.warp % 4 * args.memory.own_bytes;
}

// A place in a warp's steps. With MANY, they go through a list of bundles, each from its first k-tile to its last.
template <bool MANY>
struct Cursor {
  const Bundle* bundle;
  u32 k_tile, end_k_tile;  // of the warp's steps in this bundle
  u32 later_steps;

  DEV Cursor(const StripArgs& args, const Bundle* list, const Share& share) {
    const u32 index = MANY ? args.k_tiles.into(share.first_step) : 0;
    bundle = list + index, k_tile = share.first_step - index * args.k_tiles.value;
    const u32 end = k_tile + share.steps;
    end_k_tile = MANY ? min(end, args.k_tiles.value) : end, later_steps = end - end_k_tile;
  }

  DEV bool has_step() const { return k_tile < end_k_tile; }

  // Says whether the step that it leaves was the warp's last in this bundle.
  DEV bool advance() { return ++k_tile == end_k_tile; }

  // Says whether the warp has steps there.
  DEV bool enter_next_bundle(const StripArgs& args) {
    if (!MANY || !later_steps) return false;
    ++bundle, k_tile = 0, end_k_tile = min(later_steps, args.k_tiles.value), later_steps -= end_k_tile;
    return true;
  }
};

template <class Format, bool MANY>
class WeightLoader {
  static constexpr u32 SUBTILE = SUBTILE_BYTES<Format>, K_TILE = 2 * SUBTILE, HALF = PLANE_BYTES / 2;
  static constexpr u32 CODE_BYTES = HALF / 4;  // these three are a strip's
  static constexpr u32 SCALE_BYTES = STRIP_QUADS * Format::QUAD_SCALE_BYTES;
  static constexpr u32 ORIGIN_BYTES = STRIP_QUADS * Format::QUAD_ORIGIN_BYTES;
  static constexpr u32 ROW_SCALE_BYTES = Format::ROW_SCALE_BYTES ? 32 * Format::ROW_SCALE_BYTES : 16;

  const StripArgs& args;
  const Share share;
  const u32 lane = threadIdx.x % 32, quarter = share.warp % 4;  // of the stage's subtile
  // Each half of a plane of codes, the scales and the origins are ordered by quad.
  const u32 codes_to = kept(threadIdx.x % 128 * 16);
  const u32 scales_to = SUBTILE_CODE_BYTES<Format> + quarter * SCALE_BYTES + lane * 16;
  const u32 scales_after_codes = SUBTILE_CODE_BYTES<Format> - share.strip.quarter() * (CODE_BYTES - SCALE_BYTES);
  const char* expert;
  const char* codes;  // this lane's, in the step's subtile

 public:
  Cursor<MANY> at;

  DEV WeightLoader(const StripArgs& args, const Share& share, Cursor<MANY> at) : args(args), share(share), at(at) {}

  DEV void enter(u32 expert_index) {
    const Strip strip = share.strip;
    expert = args.gemm.weights + (u32)uniform(expert_index) * args.gemm.expert_bytes;
    const char* in_panel = expert + (strip.slab() * SUBTILE + strip.quarter() * CODE_BYTES + lane * 16);
    codes = in_panel + u64(strip.panel() * args.k_tiles.value + at.k_tile) * K_TILE;
  }

  // Of the first steps' codes, into L2. That is safe while an earlier kernel may still be writing them.
  DEV void prefetch_first() const {
    constexpr u32 LINES = 8 * PLANES<Format>;
    const u32 step = lane / LINES, line = lane % LINES;
    if (step < share.steps) prefetch(codes - lane * 16 + step * K_TILE + line / 4 * HALF + line % 4 * 128);
  }

  // With no cache policy: where part of the target is uniform, ptxas 13.0 makes an illegal instruction of such a copy.
  DEV void request(u32 stage) {
#pragma unroll
    for (u32 i = 0; i < 2 * PLANES<Format>; ++i) copy_16(stage + codes_to + i * HALF, codes + i * HALF, false);
    if (SCALE_BYTES > 0 && lane < SCALE_BYTES / 16) copy_16(stage + scales_to, codes + scales_after_codes, false);
    if constexpr (ORIGIN_BYTES > 0) {
      constexpr u32 START = SUBTILE_CODE_BYTES<Format> + 4 * SCALE_BYTES;
      const char* origins = codes + (START - share.strip.quarter() * (CODE_BYTES - ORIGIN_BYTES) - lane * 8);
      if (lane < ORIGIN_BYTES / 8) copy_cached<8>(stage + START + quarter * ORIGIN_BYTES + lane * 8, origins);
    }
    codes += K_TILE;
    if (!at.advance()) return;
    request_epilogue(stage + own_start<Format>(args, share));
    if (at.enter_next_bundle(args)) enter(at.bundle->expert);
  }

 private:
  // Each lane fills its own 16 bytes, if they hold anything.
  DEV void request_epilogue(u32 own) const {
    const u32 byte = lane_index() * 16, row = share.strip.first_of_32_rows();
    const bool bias = byte >= OWN_BIAS_START && byte < OWN_X_START && args.gemm.bias_offset;
    const u32 start = bias ? args.gemm.bias_offset + row * 4 - OWN_BIAS_START : row * Format::ROW_SCALE_BYTES;
    if (bias || byte < ROW_SCALE_BYTES) copy_cached<16>(own + byte, expert + args.body_bytes + (start + byte));
  }
};

template <class Format, bool MANY>
class TokenLoader {
  static constexpr u32 LINE_LANES = X_TILE_BYTES / 16, LINES_AT_ONCE = 32 / LINE_LANES;

  const StripArgs& args;
  const u32 line = kept(threadIdx.x % 32 / LINE_LANES), byte = threadIdx.x % LINE_LANES * 16;  // this lane's first
  const u32 lines_at, to = kept(lines_at + line * X_LINE_BYTES + byte);
  // From this k-tile on, its 16 bytes lie beyond K.
  const u32 end = kept((args.gemm.k * Input::VALUE_BYTES - byte + X_TILE_BYTES - 1) / X_TILE_BYTES);
  u32 routes;
  const char* from;

  DEV const char* source(u32 column) const {
    const u32 row = args.routes_per_row.into(at.bundle->routes[column]);
    return row_address(args.gemm.x, row, args.gemm.x_stride) + (at.k_tile * X_TILE_BYTES + byte);
  }

  DEV void enter() { routes = uniform(at.bundle->count), from = source(line); }

 public:
  Cursor<MANY> at;

  DEV TokenLoader(const StripArgs& args, const Share& share, Cursor<MANY> at)
      : args(args), lines_at(own_start<Format>(args, share) + OWN_X_START), at(at) {
    if (at.has_step()) enter();
  }

  DEV void request(u32 stage) {
    if (line < routes) copy_cached<16>(stage + to, from, at.k_tile >= end);
    from += X_TILE_BYTES;
#pragma unroll 1
    for (u32 more = LINES_AT_ONCE; more < routes; more += LINES_AT_ONCE)
      if (line + more < routes)
        copy_cached<16>(stage + to + more * X_LINE_BYTES, source(line + more), at.k_tile >= end);
    if (at.advance() && at.enter_next_bundle(args)) enter();
  }
};
