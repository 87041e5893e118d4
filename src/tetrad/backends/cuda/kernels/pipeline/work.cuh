// The GEMM kernel's arguments, and the items into which its work is cut.
//
// Before it includes an entry point, programs.py defines
//   Element, Input                   the type of the results, and the kind of input (inputs/)
//   FirstDecoder, SecondDecoder      of a layer's two GEMMs (mainloop/decoders.cuh); the same for a single one
//   DENSE                            there is no plan: every row goes to expert 0
#pragma once
#include "common/warp.cuh"
#include "epilogue/activations.cuh"
#include "mainloop/decoders.cuh"
#include "routing/plan.cuh"

struct Gemm {
  const char* x;
  const char* weights;
  char* out;
  u64 expert_bytes;
  u32 x_stride, out_stride;  // bytes
  int n, k;
  u32 top_k;        // route r reads row r / top_k of x, and writes row r of out
  u32 bias_offset;  // bytes from an expert's row scales to its bias; 0: it has none

  DEV int panels() const { return ceil_div(n, PANEL_ROWS); }
  DEV int k_tiles() const { return ceil_div(k, SUBTILE_COLUMNS); }
  DEV const char* expert(int index) const { return weights + index * expert_bytes; }
  template <class Format> DEV const char* row_scales(int index) const {
    return expert(index) + (u64)panels() * k_tiles() * 2 * SUBTILE_BYTES<Format>;
  }
};

struct GemmArgs {
  Gemm gemms[2];  // a layer's second GEMM reads what its first wrote
  Plan* plan;
  const int* sorted_ids;  // the route in each slot; null: the slot's own number
  int routes;
  int may_split;
  ActivationConstants constants;
};

// A stage always holds four subtiles, one for each accumulator of the two consumers: four slabs of one k-tile, two
// slabs of two k-tiles, or one slab of four. So one main loop serves a split_k of 1, 2 and 4.
DEV int tile_slabs(int split_k) { return 4 >> split_k / 2; }

// One chunk times a few adjacent tiles.
struct __align__(16) WorkItem {
  int tokens;  // 0 ends the kernel
  int first_slot;
  int chunk, expert;
  int gemm;  // 0 or 1
  int split_k;
  int tile_stages;
  int first_slab, end_slab;  // of all its tiles
  int stages;                // of all its tiles
  int first_k_tile;          // 0, unless the item is one tile

  DEV int width() const { return (tokens + 7) & ~7; }
};

// Calls body.operator()<Decoder>() with the decoder of that GEMM.
template <class Body>
DEV void with_decoder(int gemm, Body body) {
  if constexpr (SAME<FirstDecoder, SecondDecoder>) body.template operator()<FirstDecoder>();
  else if (gemm == 0) body.template operator()<FirstDecoder>();
  else body.template operator()<SecondDecoder>();
}

// Calls body.operator()<width>(), found by bisection. The narrowest tiles are the shortest, so they go first.
template <int LOW = 1, int HIGH = WIDTHS, class Body>
DEV void with_width(int width, Body body) {
  constexpr int MIDDLE = LOW <= 2 ? LOW : (LOW + HIGH) / 2;
  if constexpr (LOW == HIGH) body.template operator()<LOW * 8>();
  else if (width <= MIDDLE * 8) with_width<LOW, MIDDLE>(width, body);
  else with_width<MIDDLE + 1, HIGH>(width, body);
}
