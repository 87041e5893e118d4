// The main loop: in each stage, a consumer warpgroup decodes two subtiles in registers, and multiplies them by the
// tokens. Its three versions give the same bits, and leave their last stage unreleased.
#pragma once
#include "mainloop/mma_wide.cuh"
#include "mainloop/wgmma.cuh"

// It goes through `stages` stages. If that is more than one tile's, it calls store_tile after each tile but the last.
template <class Decoder, int WIDTH, class StoreTile>
DEV void multiply(Accumulators& acc, Ring& ring, int warpgroup, int split_k, int tile_stages, int stages,
                  StoreTile store_tile) {
  if constexpr (WIDTH > Input::MMA_SYNC_WIDTH && WGMMA)
    multiply_wgmma<Decoder, WIDTH>(acc, ring, warpgroup, split_k, tile_stages, stages, store_tile);
  else if constexpr (WIDTH > Input::MMA_SYNC_WIDTH || !RING_HOLDS_TWO_NARROW_STAGES)
    multiply_mma_wide<Decoder, WIDTH>(acc, ring, warpgroup, split_k, tile_stages, stages, store_tile);
  else if (split_k < 4)
    multiply_mma_narrow<Decoder, false>(acc, ring, warpgroup, split_k, tile_stages, stages, store_tile);
  else  // a split tile is never streamed
    multiply_mma_narrow<Decoder, true>(acc, ring, warpgroup, 4, stages, stages, [] {});
  forget<(WIDTH > ROOMY_WIDTH ? WIDTH : ROOMY_WIDTH)>(acc);
}
