// The ring of stages. A stage is four subtiles, and then the tokens' columns for each of its k-tiles.
// Those are arrays of [width tokens][a line of 128 bytes], in wgmma's swizzle.
#pragma once
#include "pipeline/shared_memory.cuh"

template <class Decoder> constexpr int STAGE_WEIGHT_BYTES = 4 * SUBTILE_BYTES<typename Decoder::Format>;
constexpr int MAX_STAGE_WEIGHT_BYTES = STAGE_WEIGHT_BYTES<FirstDecoder> > STAGE_WEIGHT_BYTES<SecondDecoder>
                                           ? STAGE_WEIGHT_BYTES<FirstDecoder> : STAGE_WEIGHT_BYTES<SecondDecoder>;
constexpr int STAGE_TOKENS_START = ceil_div(MAX_STAGE_WEIGHT_BYTES, SWIZZLE_BYTES) * SWIZZLE_BYTES;

constexpr int LINE_BYTES = 128;
constexpr int TOKEN_BYTES = SUBTILE_COLUMNS * Input::VALUE_BYTES;  // of one k-tile
constexpr int SPLIT_SUM_BYTES = 512;  // for each token: a split tile is added up in its last stage

DEV u32 stage_bytes(int width, int split_k) {
  constexpr bool SUMS_ARE_LARGER = SPLIT_SUM_BYTES > 2 * TOKEN_BYTES;
  const int k_tiles = SUMS_ARE_LARGER && split_k > 1 ? SPLIT_SUM_BYTES / TOKEN_BYTES : split_k;
  return STAGE_TOKENS_START + width * k_tiles * TOKEN_BYTES;
}

// A warp's position in the ring. Stages take only the bytes they need, so Hopper's holds 4 of the widest or 11 of
// the narrowest: tiles that are bound by memory get the deepest prefetch. Every warp computes the same positions.
struct Ring {
  // A stage's number is kept times this, which saves the main loop a shift on its way to the barriers.
  static constexpr u32 ONE = sizeof(StageBarriers);
  u32 index = -ONE;
  u32 begin = 0, end = 0;

  DEV void count_stage() { index += ONE; }
  DEV void advance(u32 bytes) {
    begin = end + bytes > RING_BYTES ? 0 : end;
    end = begin + bytes;
    count_stage();
  }
  DEV static StageBarriers& barriers(u32 index) {
    return *(StageBarriers*)((char*)shared_memory().stages + index % (BARRIER_SETS * ONE));
  }
  DEV static u32 parity(u32 index) { return index / (BARRIER_SETS * ONE) % 2; }

  DEV u32 address() const { return shared_address(shared_memory().ring) + begin; }
  DEV u64& granted() const { return barriers(index).granted; }
  DEV static u64& landed(u32 index) { return WGMMA ? barriers(index).landed : barriers(index).full; }
  DEV u64& landed() const { return landed(index); }
  DEV u64& full() const { return barriers(index).full; }
  DEV u64& empty() const { return barriers(index).empty; }
  DEV u32 parity() const { return parity(index); }
};

// The weight loader's position. It also knows which stages may still be in use.
struct LoaderRing : Ring {
  u32 oldest = 0;  // the index of the first stage that is not known to be released
  u32 lap = 0;     // RING_BYTES times the laps done; positions count on across laps
  u32 kept = 0;    // lane i keeps the position of stage i (mod 32)
  const u32 lane = lane_index();

  // Moves to the next stage, and waits until the consumers have released whatever it overlaps.
  DEV void acquire(u32 bytes) {
    if (end + bytes > RING_BYTES) lap += RING_BYTES;
    advance(bytes);
    if (lane == index / ONE % 32) kept = lap + begin;
    for (; lap + end - __shfl_sync(ALL_LANES, kept, oldest / ONE) > RING_BYTES; oldest += ONE)
      barrier_wait(barriers(oldest).empty, parity(oldest));
  }
};

static_assert(RING_BYTES / STAGE_TOKENS_START < BARRIER_SETS, "a stage's barriers must be free once its bytes are");
static_assert(STAGE_TOKENS_START + MAX_SPLIT_TOKENS * SUBTILE_COLUMNS * 2 <= RING_BYTES);

// Wherever a stage of 8 tokens lies, the next fits beside it, as multiply_mma_narrow needs. Only 8-bit codes in a small
// ring fail this.
constexpr bool RING_HOLDS_TWO_NARROW_STAGES = 3 * (STAGE_TOKENS_START + 8 * 4 * TOKEN_BYTES) <= RING_BYTES;
