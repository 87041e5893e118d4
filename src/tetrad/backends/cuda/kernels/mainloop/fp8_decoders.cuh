// The decoders for FP8 inputs. They give the same values, and have the members that decoders.cuh explains.
#pragma once
#include "mainloop/decoders.cuh"

// The fragment order. A thread takes the codes of two threads from one half of the subtile, rather than its own from
// both halves, and so prepares half as many scales. inputs/fp8.cuh puts the columns in that order.
template <class Format_>
struct Fp8Decoder {
  using Format = Format_;
  using Operand = typename Format::Fp8Operand;
  using Codes = uint4;
  static constexpr bool TABLE_ORDER = false, BY_HALVES = false, NEEDS_MANY_REGISTERS = false;
  static constexpr int STEPS = 4, BATCH = 4;
  Groups groups;

  DEV static float row_scale(const uint4& stored, int row) { return Format::template row_scale<Operand>(stored, row); }

  // The upper two lanes of a quad start with the second of their two, which keeps the reads in different banks.
  DEV static SubtileOffsets offsets(u32 start) {
    SubtileOffsets mine = subtile_offsets<Format>(start);
    mine.codes += threadIdx.x % 2 * 16 + threadIdx.x % 4 / 2 * (PLANE_BYTES / 2 - 16);
    return mine;
  }

  DEV static Codes load_codes(u32 stage, const SubtileOffsets& mine, int which) {
    return load_shared<16>(stage + (mine.codes ^ which * 16));
  }

  DEV void load_scales(u32 stage, const SubtileOffsets& mine, int which) {
    if (which == 0) load_groups<Format, 2>(groups, stage + mine.scales, stage + mine.origins, threadIdx.x % 4 / 2);
  }

  DEV void decode(const Codes (&codes)[2], int step, u32 (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint2 rows = Format::decode_to_fp8(word(codes[i], step), groups, step * 16 / Format::GROUP_COLUMNS);
      a[i * 2] = rows.x, a[i * 2 + 1] = rows.y;
    }
  }
};

// The table order. A thread has 32 adjacent columns of each of its two rows, and looks them up by byte permutes.
template <class Format_>
struct Fp8TableDecoder {
  using Format = Format_;
  using Operand = typename Format::Fp8Operand;
  using Codes = uint4;
  using Table = typename Format::Table;
  static constexpr bool TABLE_ORDER = true, BY_HALVES = false, NEEDS_MANY_REGISTERS = false;
  static constexpr int STEPS = 4, BATCH = 8;
  u32 scale_pair;
  Table tables[2];  // [row]

  DEV static float row_scale(const uint4& stored, int row) { return Table::row_scale(stored, row); }

  DEV static SubtileOffsets offsets(u32 start) {
    SubtileOffsets mine = subtile_offsets<Format>(start);
    mine.scales += threadIdx.x % 4 * 32 / Format::GROUP_COLUMNS * Table::SCALE_PAIR_BYTES;
    return mine;
  }

  DEV static Codes load_codes(u32 stage, const SubtileOffsets& mine, int row) {
    return load_shared<16>(stage + mine.codes + row * (PLANE_BYTES / 2));
  }

  DEV void load_scales(u32 stage, const SubtileOffsets& mine, int row) {
    if (row == 0) scale_pair = load_shared<Table::SCALE_PAIR_BYTES>(stage + mine.scales).x;
  }

  DEV void decode(const Codes (&codes)[2], int step, u32 (&a)[4]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (step == 0) tables[row].build(scale_pair, row);
      a[row] = tables[row].look_up(word(codes[row], step), 0);
      a[row + 2] = tables[row].look_up(word(codes[row], step), 1);
    }
  }
};
