// IQ4: table[code] * scale. format.cuh says what the members are for.
//
// The table's entries are integers of 8 bits. So a word of codes is looked up into INT8's codes, which that decodes.
#pragma once
#include "formats/int8.cuh"

template <class Scheme>
struct Iq4 : Int8<Scheme> {
  static constexpr int CODE_BITS = 4;

  template <class Operand> DEV static void decode(u32 codes, const Groups& groups, int group, u32 (&a)[4]) {
    Int8<Scheme>::template decode<Operand>({look_up(codes, 0), look_up(codes, 1)}, groups, group, a);
  }

  // 128 + the entries of the first or the second four codes. No magnitude has its top bit set, so the table that a code
  // does not use gives it 0.
  DEV static u32 look_up(u32 codes, int half) {
    const uint2 negatives = {0x4153687f, 0x0a162331};  // the magnitudes of codes 0 to 7 (formats/iq4.py)
    const uint2 positives = {0x26190d01, 0x71594535};  // and of 8 to 15
    return 0x80808080 + pick_four(positives, codes ^ 0x88888888, half) - pick_four(negatives, codes, half);
  }
};
