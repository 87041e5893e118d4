// (code - 128) * scale + offset, with the codes of INT8. format.cuh says what the members are for.
#pragma once
#include "formats/affine.cuh"
#include "formats/int8.cuh"

template <class Scheme>
struct Affine8 : Int8<Scheme> {
  static constexpr int QUAD_ORIGIN_BYTES = Int8<Scheme>::QUAD_SCALE_BYTES;

  template <class Operand> DEV static void decode(uint2 codes, const Groups& groups, int group, u32 (&a)[4]) {
    const AffineGroup<Operand> own(groups, group, MIDDLE_BYTES<Bf16>);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      a[i] = own.weights(subtract_pair<Operand>(byte_codes<Operand>(codes, i), MIDDLE_BYTES<Operand>), i);
  }
};
