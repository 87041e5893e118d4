// What a format's header provides. packing/orders/ and the format's Python module say how its weights were packed.
//
// A format is a struct template of its Scheme. It has these sizes:
//   CODE_BITS                            4 or 8
//   GROUP_COLUMNS                        that share a scale, within a subtile
//   QUAD_SCALE_BYTES, QUAD_ORIGIN_BYTES  in a subtile, for the even and the odd row that a quad of threads shares
//   ROW_SCALE_BYTES                      of each row
//   GLOBAL_SCALE_BYTES                   to load in their place, if it has none
//   NEEDS_MANY_REGISTERS<Operand>        its decode leaves too few for storing results inside a wide main loop
// and these functions, whose Operand is the type that the tensor cores get:
//   decode<Operand>(codes, groups, group, a)    eight codes, as a u32 or a uint2 -> a fragment of 16 columns
//   row_scale<Operand>(stored, row)             what one of a thread's four rows must then be multiplied by
// A decoded weight is its exact value, rounded at most once, and divided by that row scale.
//
// One that meets FP8 inputs also has the type Fp8Operand, decode_to_fp8, and for the table order a struct Table.
#pragma once
#include "ptx/arithmetic.cuh"

// A panel is two slabs of 64 rows. A subtile is 128 columns of a slab: its codes, its scales, and its origins,
// which are the zero points or offsets. The codes take one plane for every four bits that each has.
constexpr int PANEL_ROWS = 128, SUBTILE_COLUMNS = 128, PLANE_BYTES = 4096, QUADS = 32;
template <class Format> constexpr int PLANES = Format::CODE_BITS / 4;
template <class Format> constexpr int SUBTILE_CODE_BYTES = PLANES<Format> * PLANE_BYTES;

// GROUP is 0 for a whole row.
template <int GROUP_, bool ZEROS_, bool FP16_SCALES_>
struct Scheme {
  static constexpr int GROUP = GROUP_;
  static constexpr bool ZEROS = ZEROS_, FP16_SCALES = FP16_SCALES_;
};

// Some adjacent groups of a quad's two rows, as they are stored.
struct Groups { uint4 scales, origins; };

// Registers 0 and 2 of a fragment are the even row's, and 1 and 3 the odd row's.
// From a pair of both rows' values, this gives that of register i in both halves.
DEV u32 of_row(u32 pair, int i) { return i % 2 ? high_twice(pair) : low_twice(pair); }

// Stored scales reach up to their type's top binade. This moves a pair from BF16's to FP16's.
DEV u32 narrow_scales(u32 pair) {
  constexpr u32 RATIO = in_both_halves(FP32_BIAS + F16::TOP_EXPONENT - Bf16::TOP_EXPONENT << 7);  // 2^-112 in BF16
  pair = multiply_pair<Bf16>(pair, RATIO);
  return round_pair<F16>(widen<Bf16>(pair, 0), widen<Bf16>(pair, 1));
}

// For row scales that are a byte of exponent each (formats/row_scales.py): that of `row`, times 2^shift.
DEV float exponent_row_scale(const uint4& stored, int row, int shift) {
  const u32 bits = byte_of(stored.x, row) << FP32_MANTISSA_BITS;
  if (shift < 0) return __uint_as_float(bits) * power_of_two(shift);  // it may become subnormal
  return __uint_as_float(bits + (shift << FP32_MANTISSA_BITS));       // one instruction fewer
}

// From a table of eight bytes, those that the low or the high four nibbles pick.
DEV u32 pick_four(uint2 table, u32 nibbles, int half) {
  return pick_bytes(table.x, table.y, half ? high_half(nibbles) : nibbles);
}
