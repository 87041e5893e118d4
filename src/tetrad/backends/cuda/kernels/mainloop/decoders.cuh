// A decoder takes one thread's share of a subtile from shared memory to A fragments. It joins a format, a packed order
// and a kind of input. A GEMM program has one for each GEMM: FirstDecoder and SecondDecoder.
#pragma once
#include "formats/format.cuh"
#include "ptx/shared.cuh"

template <class Format>
constexpr int SUBTILE_BYTES = SUBTILE_CODE_BYTES + QUADS * (Format::QUAD_SCALE_BYTES + Format::QUAD_ZERO_BYTES);

// Where a thread's data lies, in bytes from the start of a stage.
struct SubtileOffsets { u32 codes, scales, zeros; };

// For the subtile that starts at `start`. Each thread of a warpgroup has 16 bytes in each half of the codes.
template <class Format>
DEV SubtileOffsets subtile_offsets(u32 start) {
  constexpr int SCALES = Format::QUAD_SCALE_BYTES, ZEROS = Format::QUAD_ZERO_BYTES;
  return {.codes = start + threadIdx.x % 128 * 16,
          .scales = start + SUBTILE_CODE_BYTES + threadIdx.x % 128 / 4 * SCALES,
          .zeros = start + SUBTILE_CODE_BYTES + QUADS * SCALES + threadIdx.x % 128 / 4 * ZEROS};
}

// A quad's scales and zero points for one of a subtile's PARTS parts. A group that spans the parts is in each.
template <class Format, int PARTS>
DEV void load_groups(Groups& groups, u32 scales_at, u32 zeros_at, int part) {
  constexpr int ALL_SCALES = Format::QUAD_SCALE_BYTES, SCALE_BYTES = ALL_SCALES > 4 ? ALL_SCALES / PARTS : ALL_SCALES;
  constexpr int ALL_ZEROS = Format::QUAD_ZERO_BYTES, ZERO_BYTES = ALL_ZEROS > 1 ? ALL_ZEROS / PARTS : ALL_ZEROS;
  if constexpr (SCALE_BYTES > 0)
    groups.scales = load_shared<SCALE_BYTES>(scales_at + part * (ALL_SCALES - SCALE_BYTES));
  if constexpr (ZERO_BYTES > 0)
    groups.zeros = load_shared<ZERO_BYTES>(zeros_at + part * (ALL_ZEROS - ZERO_BYTES)).x;
}

// The fragment order, to BF16 or FP16.
template <class Format_, class Element>
struct Decoder16 {
  using Format = Format_;
  using Operand = Element;
  static constexpr bool TABLE_ORDER = false;
  static constexpr int STEPS = 8;  // instructions for one subtile, of 32 bytes of columns each
  static constexpr int BATCH = 8;  // wgmmas that are decoded at a time, where the registers allow
  static constexpr bool NEEDS_MANY_REGISTERS = Format::template NEEDS_MANY_REGISTERS<Operand>;
  Groups groups;

  DEV static float row_scale(const uint4& stored, int row) { return Format::template row_scale<Operand>(stored, row); }

  DEV static SubtileOffsets offsets(u32 start) { return subtile_offsets<Format>(start); }

  // In these, `stage` is the stage's address, plus one subtile for the thread's second slab.
  DEV static u32 codes_address(u32 stage, const SubtileOffsets& mine, int half) {
    return stage + mine.codes + half * (SUBTILE_CODE_BYTES / 2);
  }

  DEV void load_scales(u32 stage, const SubtileOffsets& mine) {
    load_groups<Format, 1>(groups, stage + mine.scales, stage + mine.zeros, 0);
  }

  DEV void decode(const uint4 (&codes)[2], int step, u32 (&a)[4]) const {
    decode_word(word(codes[step / 4], step % 4), step, a);
  }

  // The mma.sync loops hold one half of a subtile at a time, and count steps from its start.
  DEV void load_scales_of_half(u32 stage, const SubtileOffsets& mine, int half) {
    load_groups<Format, 2>(groups, stage + mine.scales, stage + mine.zeros, half);
  }

  DEV void decode_word(u32 codes, int step, u32 (&a)[4]) const {
    Format::template decode<Operand>(codes, groups, step * 16 / Format::GROUP_COLUMNS, a);
  }
};
