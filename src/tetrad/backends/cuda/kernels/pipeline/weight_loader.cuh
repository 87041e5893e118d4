// Filling the ring with weights: by bulk copies where the chip has them. The scheduler warp does it.
// The loaders share issue slots with the consumers, which have none to spare, so their loops are kept very short.
#pragma once
#include "pipeline/ring.cuh"

// An SM's reads return roughly in order, and its first token rows are requested later than its first weights, because
// their ids have to be read. So only this many stages go ahead of them; a full ring would delay the start by 5 us.
constexpr int SLOW_START = 2;

// Arrivals at a barrier that waits for one warp's copies.
constexpr int COPY_ARRIVALS = BULK ? 1 : 32;

// Without bulk copies, the warp does the same 512 bytes at a time.
template <int MAX_BYTES>
DEV void copy_by_warp(u32 to, const char* from, u32 bytes, u64 policy) {
  const u32 mine = threadIdx.x % 32 * 16;
#pragma unroll
  for (u32 at = 0; at < MAX_BYTES; at += 512)
    copy_16_if(at + 512 <= bytes || at + mine < bytes, to + mine + at, from + mine + at, policy);
}

// Past the edge of the matrix, an earlier subtile is repeated: its rows are not stored, or its columns meet zeros.
template <class Decoder, int SPLIT_K>
DEV void load_tiles(LoaderRing& ring, const Gemm& gemm, const WorkItem& item, bool read_again) {
  constexpr int SUBTILE = SUBTILE_BYTES<typename Decoder::Format>, K_TILE_BYTES = 2 * SUBTILE;
  constexpr int COPIES = SPLIT_K == 4 ? 4 : 2, BYTES = STAGE_WEIGHT_BYTES<Decoder> / COPIES;
  const u64 policy = read_again ? policy_evict_normal() : policy_evict_first();
  const u32 panel_bytes = gemm.k_tiles() * K_TILE_BYTES, bytes = stage_bytes(item.width(), SPLIT_K);
  const int k_tiles = min(gemm.k_tiles() - item.first_k_tile, item.tile_stages * SPLIT_K);
  for (u32 slab = item.first_slab; slab < item.end_slab; slab += tile_slabs(SPLIT_K)) {
    const char* from = gemm.expert(item.expert) + (u64)(slab / 2) * panel_bytes + slab % 2 * SUBTILE;
    from += (u32)item.first_k_tile * K_TILE_BYTES;
    const u32 next_panel = slab + 2 < item.end_slab ? panel_bytes : 0;
#pragma unroll 1
    for (int left = k_tiles; left > 0; left -= SPLIT_K, from += SPLIT_K * K_TILE_BYTES) {
      ring.acquire(bytes);
      if (ring.index == SLOW_START * Ring::ONE && item.gemm == 0) barrier_wait(Ring::landed(0), 0);
      if constexpr (DENSE) wait_for_previous_kernel();  // as late as possible; a plan has been waited for already
      auto source = [&](int i) {
        return from + (SPLIT_K == 1 ? i * next_panel : i == 0 || i < left ? i * K_TILE_BYTES : 0u);
      };
      if constexpr (!BULK) {
        warp_arrive(ring.granted());
#pragma unroll
        for (int i = 0; i < COPIES; ++i) copy_by_warp<BYTES>(ring.address() + i * BYTES, source(i), BYTES, policy);
        barrier_arrive_after_copies(ring.full());
      } else if (elect_lane()) {
        barrier_arrive(ring.granted());
        barrier_arrive_expecting(ring.full(), STAGE_WEIGHT_BYTES<Decoder>);
#pragma unroll
        for (int i = 0; i < COPIES; ++i) copy_bulk(ring.address() + i * BYTES, source(i), BYTES, ring.full(), policy);
      }
      __syncwarp();
    }
  }
}

// `read_again`: other items have the same weights, so L2 should keep them.
DEV void load_weights(LoaderRing& ring, const Gemm& gemm, const WorkItem& item, bool read_again) {
  with_decoder(item.gemm, [&]<class Decoder>() {
    if (item.split_k == 1) load_tiles<Decoder, 1>(ring, gemm, item, read_again);
    else if (item.split_k == 2) load_tiles<Decoder, 2>(ring, gemm, item, read_again);
    else load_tiles<Decoder, 4>(ring, gemm, item, read_again);
  });
}
