// From packed codes to the A fragment that wgmma and mma.sync share.
#pragma once
#include "ptx.cuh"

// Eight codes -> one A fragment of round((code - 8) * scale), up to the expert's power-of-two factor.
// The BF16 bit pattern n < 256 is exactly n * 2^-133, so a mask alone converts a nibble. `scales` holds the even
// row's scale times 2^133 and the odd row's times 2^129. -8 * scale is exact, so the FMA rounds once.
DEV void decode_int4(u32 codes, u32 scales, u32 (&a)[4]) {
  const u32 offsets = multiply_pair(scales, 0x80808008);  // times (-2^-130, -2^-126)
  a[0] = fma_pair(codes & 0x000f000f, low_twice(scales), low_twice(offsets));
  a[1] = fma_pair(codes & 0x00f000f0, high_twice(scales), high_twice(offsets));
  a[2] = fma_pair(codes >> 8 & 0x000f000f, low_twice(scales), low_twice(offsets));
  a[3] = fma_pair(codes >> 8 & 0x00f000f0, high_twice(scales), high_twice(offsets));
}
