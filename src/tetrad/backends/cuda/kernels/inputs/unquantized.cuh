// Rows that are multiplied as the caller gave them. The members are those of every kind of input.
//
// A GEMM program calls its own kind `Input`, and the type of its results and of the caller's rows `Element`.
#pragma once
#include "mainloop/decoders.cuh"

struct UnquantizedInput {
  static constexpr int VALUE_BYTES = 2;
  // Whether a GEMM reads converted rows from scratch. Those are padded to whole k-tiles, and followed by a token scale.
  // Such a kind has token_scale_offset and convert_row.
  static constexpr bool CONVERTED = false;
  // Up to this width a tile uses mma.sync. The decode bounds it, and mma.sync gets in its way less than wgmma.
  static constexpr int MMA_SYNC_WIDTH = 8;

  template <class Format, class Element> using FragmentDecoder = Decoder16<Format, Element>;
};
