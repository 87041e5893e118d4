// The decode of weights that are packed for FP8: byte permutes on a table of the group's eight magnitudes.
// It gives the same values as decode.cuh. table_words.py says how the codes were packed.
#pragma once
#include "decode.cuh"

// Of one group of one row. `scales` holds the even row's and the odd row's.
struct Table {
  uint2 sizes, negatives;

  DEV void build(u32 scales, int row) {
    if constexpr (MXFP4) {
      // The row's largest scale is 254, and its 1.0 becomes 2^13. One more than 2^26 below that counts as 2^26 below.
      const u32 exponent = max(__byte_perm(scales, 0, 0x4440 + row), 228u) - 226;
      sizes = {exponent * 0x04040400 + 0x01fffc00, exponent * 0x04040404 + 0x0a080604};
    } else {
      // A byte of `sizes` is 0x80 + the magnitude's code, and one of `negatives` is that code + 1. The first entry is
      // 8 on the side that the scale's sign gives it, and 0 on the other.
      const u32 size = of_row((FP16_SCALES ? scales : narrow_scales(scales)) | 0x80008000, row);
      auto times = [&](u32 steps) { return round_to_e4m3(multiply_pair<true>(size, steps)); };
      const u32 low = join_pairs(times(0x0c001800), times(0x12001000));   // 8, 1, 2, 3, times 2^-12
      const u32 high = join_pairs(times(0x15001400), times(0x17001600));  // 4, 5, 6, 7
      const u32 flipped = pick_bytes(scales, 0, 0x4449 + row * 2);
      sizes = {low & (flipped | ~0x7f), high};
      negatives = {(low & ~(flipped & 0x7f)) - 0x7f7f7f7f, high - 0x7f7f7f7f};
    }
  }

  // The first or the second four of a word's eight weights.
  DEV u32 look_up(u32 codes, int half) const {
    auto pick = [&](uint2 table, u32 picks) { return pick_bytes(table.x, table.y, half ? high_half(picks) : picks); };
    if constexpr (MXFP4) return mask_and_set(codes << half * 4, 0x80808080, pick(sizes, codes & 0x77777777));
    // The table that a code does not use gives it 0xff or 0, so the sum has the right sign.
    else return pick(sizes, codes ^ 0x88888888) + pick(negatives, codes) - 0x80808080;
  }
};

// A thread's two tables for a piece. It is used as Groups is.
struct Tables {
  static constexpr int SCALE_BYTES = INT4 ? 4 : 2;
  u32 scales;
  Table rows[2];

  DEV void load(u32 scales_at, u32, int) { scales = load_shared<SCALE_BYTES>(scales_at).x; }

  // Word k of each row -> the fragment of step k.
  DEV void decode(const uint4 (&codes)[2], int k, u32 (&a)[4]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (k == 0) rows[row].build(scales, row);
      a[row] = rows[row].look_up(word(codes[row], k), 0), a[row + 2] = rows[row].look_up(word(codes[row], k), 1);
    }
  }
};
