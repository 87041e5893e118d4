// What the formats with offsets share. formats/affine.py says how an offset is stored.
#pragma once
#include "formats/integer.cuh"

// A group's scale and offset for both rows, ready for one FMA with a count of steps.
template <class Operand>
struct AffineGroup {
  u32 scales, offsets;

  // `middle_steps` is what the middle code's number of steps comes to in BF16, for the even row and for the odd.
  // In FP16 it is a half, whatever the width of the codes.
  DEV AffineGroup(const Groups& groups, int group, u32 middle_steps) {
    constexpr u32 FP16_HALVES = in_both_halves(0x3800);
    scales = word(groups.scales, group), offsets = word(groups.origins, group);
    if constexpr (SAME<Operand, F16>) scales = narrow_scales(scales), offsets = narrow_scales(offsets);
    offsets = multiply_pair<Operand>(offsets, SAME<Operand, F16> ? FP16_HALVES : middle_steps);
  }

  // Register i of a fragment.
  DEV u32 weights(u32 steps, int i) const { return fma_pair<Operand>(steps, of_row(scales, i), of_row(offsets, i)); }
};
