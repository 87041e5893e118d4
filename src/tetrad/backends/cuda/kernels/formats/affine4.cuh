// (code - 8) * scale + offset, with the codes of INT4. format.cuh says what the members are for.
#pragma once
#include "formats/affine.cuh"
#include "formats/int4.cuh"

template <class Scheme>
struct Affine4 : Int4<Scheme> {
  using Codes = Int4<Scheme>;
  static constexpr int QUAD_ORIGIN_BYTES = Codes::QUAD_SCALE_BYTES;
  template <class Operand> static constexpr bool NEEDS_MANY_REGISTERS = false;

  template <class Operand> DEV static void decode(u32 codes, const Groups& groups, int group, u32 (&a)[4]) {
    const AffineGroup<Operand> own(groups, group, Codes::ZERO_CODE_STEPS);
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = own.weights(Codes::template steps<Operand>(codes, Codes::ZERO_CODES, i), i);
  }
};
