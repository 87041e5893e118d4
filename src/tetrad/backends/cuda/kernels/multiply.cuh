// The main loop: a consumer warpgroup decodes two pieces per stage in registers and multiplies them by the tokens.
#pragma once
#include "pipeline.cuh"
#include "tables.cuh"
#include "wgmma.cuh"

// [slab][8 tokens * 4 + row parity * 2 + token parity]. A tile of any width uses the front of the same registers.
using Accumulators = float[2][MAX_WIDTH / 2];

constexpr int ROOMY_WIDTH = 128;  // up to here, the accumulators leave registers to spare

// Lets the code before this use the registers of the tokens from FIRST on. ptxas cannot see that they hold nothing.
template <int FIRST>
DEV void forget(Accumulators& acc) {
#pragma unroll
  for (int i = FIRST; i < MAX_WIDTH; ++i) acc[i % 2][i / 2] = 0;
}

// wgmma's descriptor for token rows of 128 swizzled bytes, 1024 bytes per 8 rows.
DEV u64 token_descriptor(u32 address) { return 1ull << 62 | 64ull << 32 | address / 16; }

// Here the decode is the limit, and mma.sync gets in its way less than wgmma. On Hopper, only wgmma takes FP8.
constexpr int MMA_WIDTH = FP8 ? 0 : 8;
// Up to here, leaving the main loop costs as much as a tile of short K. The longest decodes leave too few registers.
constexpr int STREAMED = !WGMMA || (FP16_SCALES && !TO_FP16) ? 32 : 64;

// With FP8 any order of columns will do. So in the ordinary order, a thread reads twice as many from half as many
// groups, and prepares fewer scales. fp8_rows.cuh gives that order, which also keeps the reads in different banks.
constexpr bool PAIRED = FP8 && !TABLES;

// Where a thread finds its operands in a stage.
struct Operands {
  u32 codes, scales, zeros;  // of its first piece
  u32 tokens[2];             // [slab]

  DEV Operands(u32 group, u32 split, u32 width) {
    pin(split);  // or this is computed for every width ahead of the loop over tiles, and spills
    const bool may_be_quarter = width * 4 <= MAX_SPLIT_TOKENS;
    codes = group * 2 * PIECE_BYTES + threadIdx.x % 128 * 16;
    if constexpr (PAIRED) codes += threadIdx.x % 2 * 16 + threadIdx.x % 4 / 2 * (PIECE_CODES / 2 - 16);
    scales = group * 2 * PIECE_BYTES + PIECE_CODES + threadIdx.x % 128 / 4 * QUAD_SCALES;
    if constexpr (TABLES) scales += threadIdx.x % 4 * 32 / GROUP_COLUMNS * Tables::SCALE_BYTES;
    zeros = group * 2 * PIECE_BYTES + PIECE_CODES + 32 * QUAD_SCALES + threadIdx.x % 128 / 4 * QUAD_ZEROS;
#pragma unroll
    for (u32 slab = 0; slab < 2; ++slab)
      tokens[slab] = STAGE_TOKENS + (group * 2 + (may_be_quarter ? slab : 0)) * split / 4 * width * TOKEN_BYTES;
  }
};

// Starts the wgmmas of one stage. One batch is decoded while the one before it is multiplied.
template <int WIDTH, class Decoder>
DEV void start_stage(Accumulators& acc, u32 stage, const Operands& mine, bool add) {
  // The widest tiles leave registers for only one slab's codes and two small batches. Others alternate between slabs.
  constexpr bool TIGHT = WIDTH > ROOMY_WIDTH;
  constexpr int STEPS = FP8 ? 4 : 8, BATCH = TIGHT ? 2 : 8 >> PAIRED;  // wgmmas: per slab, and at a time
  Decoder decoders[2];                                                 // [slab]
  uint4 codes[2][2];                                                   // [slab][half]
  u64 tokens[2];
  auto load = [&](int slab, int half) {
    const u32 piece = stage + slab * PIECE_BYTES;
    if (half == 0) decoders[slab].load(piece + mine.scales, piece + mine.zeros, PAIRED ? threadIdx.x % 4 / 2 : 0);
    if (half == 0) pin(tokens[slab] = token_descriptor(stage + mine.tokens[slab]));
    const u32 at = PAIRED ? piece + (mine.codes ^ half * 16) : piece + mine.codes + half * (PIECE_CODES / 2);
    codes[slab][half] = load_shared<16>(at);
  };
  if constexpr (!TIGHT) load(0, 0), load(1, 0), load(0, 1), load(1, 1);
#pragma unroll
  for (int first = 0; first < 2 * STEPS; first += BATCH) {
    auto slab_of = [&](int i) { return TIGHT ? first / STEPS : i % 2; };
    auto step_of = [&](int i) { return TIGHT ? first % STEPS + i : (first + i) / 2; };
    if (TIGHT && first % STEPS == 0) load(slab_of(0), 0), load(slab_of(0), 1);
    if (TIGHT && first >= 2 * BATCH) wgmma_wait<1>();
    u32 a[BATCH][4];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int k = step_of(i), slab = slab_of(i);
      if constexpr (FP8) decoders[slab].decode(codes[slab], k, a[i]);
      else decoders[slab].decode(word(codes[slab][k / 4], k % 4), k, a[i]);
#pragma unroll
      for (u32& part : a[i]) pin(part);
    }
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int k = step_of(i), slab = slab_of(i);
      const u64 b = tokens[WIDTH * 4 <= MAX_SPLIT_TOKENS ? slab : 0];  // only a quarter tile's slabs differ
      wgmma<WIDTH>(acc[slab], a[i], b + k / 4 * WIDTH * 8 + k % 4 * 2, k > 0 || add);
    }
    wgmma_commit();
  }
}

// All three loops run through `stages` stages, and leave the last one unreleased. If that is more than a tile's
// `steps`, they call store_tile after each tile but the last. They give the same bits.

// No wgmma is left running at the end of an iteration: with this many loops, ptxas would then serialise them all.
template <int WIDTH, class StoreTile>
DEV void multiply_wgmma(Accumulators& acc, Ring& ring, int group, int split, int steps, int stages,
                        StoreTile store_tile) {
  const Operands mine(group, split, WIDTH);
  if constexpr (CUDA_RELEASE < 1209) {  // older compilers serialise a wgmma whose accumulators may be undefined
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) pin(acc[i % 2][i / 2] = 0);
  }
  int step = 0;
#pragma unroll 1
  do {
    ring.advance(stage_bytes(WIDTH, split));
    barrier_wait(ring.full(), ring.parity());
    if constexpr (TABLES) start_stage<WIDTH, Tables>(acc, ring.address(), mine, step > 0);
    else start_stage<WIDTH, Groups<1 + FP8>>(acc, ring.address(), mine, step > 0);
    wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) pin(acc[i % 2][i / 2]);
    ++step, --stages;
    warp_arrive(ring.empty(), stages > 0);
    if (WIDTH <= STREAMED && step == steps && stages > 0) store_tile(), step = 0;
  } while (stages > 0);
}

// Each half of a stage is read from shared memory while the half before it is decoded and multiplied.
template <bool QUARTER, class StoreTile>
DEV void multiply_mma(Accumulators& acc, Ring& ring, int group, int split, int steps, int stages,
                      StoreTile store_tile) {
  constexpr int WIDTH = MMA_WIDTH;
  const Operands mine(group, split, WIDTH);
  const u32 token = threadIdx.x % 8, swizzled = token * 128 + (threadIdx.x % 32 / 8 ^ token) * 16;
  struct { uint4 codes, tokens[2]; Groups<2> groups; } held[2][2];  // [half][slab]; tokens by 32 columns

  auto read = [&](int half) {
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      const u32 piece = ring.address() + slab * PIECE_BYTES;
      const u32 tokens = ring.address() + mine.tokens[slab] + half * WIDTH * 128;
      held[half][slab].codes = load_shared<16>(piece + mine.codes + half * (PIECE_CODES / 2));
      held[half][slab].groups.load(piece + mine.scales, piece + mine.zeros, half);
#pragma unroll
      for (int i = 0; i < (QUARTER || slab == 0 ? 2 : 0); ++i)
        held[half][slab].tokens[i] = load_matrices(tokens + (swizzled ^ i * 64));
    }
  };
  auto multiply_half = [&](int half) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int k = i / 2, slab = i % 2;
      const uint4& tokens = held[half][QUARTER ? slab : 0].tokens[k / 2];
      u32 a[4];
      held[half][slab].groups.decode(word(held[half][slab].codes, k), k, a);
      mma(acc[slab], a, word(tokens, k % 2 * 2), word(tokens, k % 2 * 2 + 1));
    }
  };
  auto clear = [&] {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) acc[i % 2][i / 2] = 0;
  };

  clear();
  ring.advance(stage_bytes(WIDTH, split));
  barrier_wait(ring.full(), ring.parity());
  read(0);
  int step = 0;
#pragma unroll 1
  do {
    read(1), multiply_half(0);
    u64& finished = ring.empty();
    ++step, --stages;
    if (stages > 0) ring.advance(stage_bytes(WIDTH, split));  // after the last stage, reading it again is harmless
    barrier_wait(ring.full(), ring.parity());
    read(0), multiply_half(1);
    warp_arrive(finished, stages > 0);
    if (step == steps && stages > 0) store_tile(), clear(), step = 0;
  } while (stages > 0);
}

// Wider tiles without wgmma. Each decoded fragment meets all the tokens, so the reads need no head start.
template <int WIDTH, class StoreTile>
DEV void multiply_mma_wide(Accumulators& acc, Ring& ring, int group, int split, int steps, int stages,
                           StoreTile store_tile) {
  constexpr bool MAY_BE_QUARTER = WIDTH * 4 <= MAX_SPLIT_TOKENS;  // only then do the slabs meet different tokens
  const Operands mine(group, split, WIDTH);
  const u32 token = threadIdx.x % 8, swizzled = token * 128 + (threadIdx.x % 32 / 8 ^ token) * 16;
  auto clear = [&] {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) acc[i % 2][i / 2] = 0;
  };

  clear();
  int step = 0;
#pragma unroll 1
  do {
    ring.advance(stage_bytes(WIDTH, split));
    barrier_wait(ring.full(), ring.parity());
#pragma unroll(WIDTH <= 32 ? 2 : 1)  // ptxas would start more of a whole stage at once than the registers hold
    for (int half = 0; half < 2; ++half) {
      Groups<2> groups[2];  // [slab]
      uint4 codes[2];
#pragma unroll
      for (int slab = 0; slab < 2; ++slab) {
        const u32 piece = ring.address() + slab * PIECE_BYTES;
        groups[slab].load(piece + mine.scales, piece + mine.zeros, half);
        codes[slab] = load_shared<16>(piece + mine.codes + half * (PIECE_CODES / 2));
      }
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
        u32 a[4][4];  // [16 columns * 2 + slab]
#pragma unroll
        for (int i = 0; i < 4; ++i) groups[i % 2].decode(word(codes[i % 2], k + i / 2), k + i / 2, a[i]);
        const u32 at = ring.address() + half * WIDTH * 128 + (swizzled ^ k * 32);
#pragma unroll
        for (int j = 0; j < WIDTH / 8; ++j) {
          uint4 tokens[2];
          tokens[0] = tokens[1] = load_matrices(at + mine.tokens[0] + j * 1024);
          if constexpr (MAY_BE_QUARTER) tokens[1] = load_matrices(at + mine.tokens[1] + j * 1024);
#pragma unroll
          for (int i = 0; i < 4; ++i)
            mma(acc[i % 2] + j * 4, a[i], word(tokens[i % 2], i / 2 * 2), word(tokens[i % 2], i / 2 * 2 + 1));
        }
      }
    }
    ++step, --stages;
    warp_arrive(ring.empty(), stages > 0);
    if (WIDTH <= STREAMED && step == steps && stages > 0) store_tile(), clear(), step = 0;
  } while (stages > 0);
}

// A quarter tile is never streamed.
template <int WIDTH, class StoreTile>
DEV void multiply(Accumulators& acc, Ring& ring, int group, int split, int steps, int stages, StoreTile store_tile) {
  if constexpr (WIDTH > MMA_WIDTH && WGMMA) multiply_wgmma<WIDTH>(acc, ring, group, split, steps, stages, store_tile);
  else if constexpr (WIDTH > MMA_WIDTH) multiply_mma_wide<WIDTH>(acc, ring, group, split, steps, stages, store_tile);
  else if (split < 4) multiply_mma<false>(acc, ring, group, split, steps, stages, store_tile);
  else multiply_mma<true>(acc, ring, group, 4, stages, stages, [] {});
  forget<(WIDTH > ROOMY_WIDTH ? WIDTH : ROOMY_WIDTH)>(acc);
}
