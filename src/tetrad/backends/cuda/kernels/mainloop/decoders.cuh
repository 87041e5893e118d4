// A decoder takes one thread's share of a subtile from shared memory to A fragments. It joins a format, a packed order
// and a kind of input. A GEMM program has one for each GEMM: FirstDecoder and SecondDecoder.
#pragma once
#include "formats/format.cuh"
#include "ptx/shared.cuh"

template <class Format>
constexpr int SUBTILE_BYTES =
    SUBTILE_CODE_BYTES<Format> + QUADS * (Format::QUAD_SCALE_BYTES + Format::QUAD_ORIGIN_BYTES);

// Where a thread's data lies, in bytes from the start of a stage.
struct SubtileOffsets { u32 codes, scales, origins; };

// For the subtile that starts at `start`. Each thread of a warpgroup has 16 bytes in each half of each plane.
template <class Format>
DEV SubtileOffsets subtile_offsets(u32 start) {
  constexpr int SCALES = Format::QUAD_SCALE_BYTES, ORIGINS = Format::QUAD_ORIGIN_BYTES;
  return {.codes = start + threadIdx.x % 128 * 16,
          .scales = start + SUBTILE_CODE_BYTES<Format> + threadIdx.x % 128 / 4 * SCALES,
          .origins = start + SUBTILE_CODE_BYTES<Format> + QUADS * SCALES + threadIdx.x % 128 / 4 * ORIGINS};
}

// A quad's scales and origins for one of a subtile's PARTS parts. A group that spans the parts is in each.
template <class Format, int PARTS>
DEV void load_groups(Groups& groups, u32 scales_at, u32 origins_at, int part) {
  constexpr int CUTS = Format::GROUP_COLUMNS < SUBTILE_COLUMNS ? PARTS : 1;
  constexpr int ALL_SCALES = Format::QUAD_SCALE_BYTES, SCALE_BYTES = ALL_SCALES / CUTS;
  constexpr int ALL_ORIGINS = Format::QUAD_ORIGIN_BYTES, ORIGIN_BYTES = ALL_ORIGINS / CUTS;
  if constexpr (SCALE_BYTES > 0)
    groups.scales = load_shared<SCALE_BYTES>(scales_at + part * (ALL_SCALES - SCALE_BYTES));
  if constexpr (ORIGIN_BYTES > 0)
    groups.origins = load_shared<ORIGIN_BYTES>(origins_at + part * (ALL_ORIGINS - ORIGIN_BYTES));
}

// A thread's codes for half a subtile, by the number of planes.
struct TwoPlanes { uint4 first, second; };
template <int> struct HalfCodes { using Type = uint4; };
template <> struct HalfCodes<2> { using Type = TwoPlanes; };

DEV uint2 word(const TwoPlanes& codes, int i) { return {word(codes.first, i), word(codes.second, i)}; }

// The fragment order, to BF16 or FP16.
template <class Format_, class Element>
struct Decoder16 {
  using Format = Format_;
  using Operand = Element;
  using Codes = typename HalfCodes<PLANES<Format>>::Type;
  static constexpr bool TABLE_ORDER = false;
  static constexpr int STEPS = 8;  // instructions for one subtile, of 32 bytes of columns each
  // A whole subtile would take too many registers, so every loop loads its second half after decoding the first.
  static constexpr bool BY_HALVES = PLANES<Format> > 1 || Format::QUAD_ORIGIN_BYTES > 4;
  static constexpr int BATCH = 8;  // wgmmas that are decoded at a time, where the registers allow
  static constexpr bool NEEDS_MANY_REGISTERS = Format::template NEEDS_MANY_REGISTERS<Operand>;
  Groups groups;

  DEV static float row_scale(const uint4& stored, int row) { return Format::template row_scale<Operand>(stored, row); }

  DEV static SubtileOffsets offsets(u32 start) { return subtile_offsets<Format>(start); }

  // In these, `stage` is the stage's address, plus one subtile for the thread's second slab.
  DEV static Codes load_codes(u32 stage, const SubtileOffsets& mine, int half) {
    const u32 at = stage + mine.codes + half * (PLANE_BYTES / 2);
    if constexpr (PLANES<Format> == 1) return load_shared<16>(at);
    else return {load_shared<16>(at), load_shared<16>(at + PLANE_BYTES)};
  }

  // Unless it goes BY_HALVES, those of both halves come with the first.
  DEV void load_scales(u32 stage, const SubtileOffsets& mine, int half) {
    if constexpr (BY_HALVES) load_scales_of_half(stage, mine, half);
    else if (half == 0) load_groups<Format, 1>(groups, stage + mine.scales, stage + mine.origins, 0);
  }

  DEV void decode(const Codes (&codes)[2], int step, u32 (&a)[4]) const {
    decode_step(codes[step / 4], BY_HALVES ? step % 4 : step, a);
  }

  // The main loops on mma.sync always hold one half at a time, and count steps from its start.
  DEV void load_scales_of_half(u32 stage, const SubtileOffsets& mine, int half) {
    load_groups<Format, 2>(groups, stage + mine.scales, stage + mine.origins, half);
  }

  DEV void decode_step(const Codes& codes, int step, u32 (&a)[4]) const {
    Format::template decode<Operand>(word(codes, step % 4), groups, step * 16 / Format::GROUP_COLUMNS, a);
  }
};
