// From accumulators to memory. A thread holds four adjacent rows of the weights for two of every eight tokens: four
// features, or the gate and up values of two. So scales, bias and activation need no exchange between threads.
#pragma once
#include "mainloop/operands.cuh"

// If the input has any. They are powers of two, so this rounds nothing.
template <int WIDTH>
DEV void apply_token_scales(Accumulators& acc, const EpilogueData& data, int width) {
  if constexpr (TOKEN_SCALE_BYTES > 0) {
#pragma unroll
    for (int j = 0; j < WIDTH / 8; ++j) {
      if (j % 4 == 2 && j * 8 >= width) break;  // a test at every j would cost more than it saves
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        const float scale = __uint_as_float(load_shared<4>(data.token_scale(j * 8 + threadIdx.x % 4 * 2 + t)).x);
#pragma unroll
        for (int row = 0; row < 4; ++row) acc[row / 2][j * 4 + row % 2 * 2 + t] *= scale;
      }
    }
  }
}

// Bit i: row first + i is in the matrix, and in a tile that starts at this slab.
DEV u32 live_rows(int first, const Gemm& gemm, u32 slab, int split_k) {
  const u32 in_matrix = (1 << min(max(gemm.n - first, 0), 4)) - 1;
  return in_matrix & (split_k == 4 ? 0b11 << slab % 2 * 2 : 0b1111);
}

// A thread's four rows of a tile.
template <class Decoder>
struct Rows {
  using Format = typename Decoder::Format;
  u32 routes_at, row_scales_at;  // in shared memory; of token 0 and of row 0
  u32 first;
  u32 live;
  float4 bias;

  DEV Rows(const EpilogueData& data, const WorkItem& item)
      : routes_at(shared_address(data.routes)), row_scales_at(data.row_scales<Format>(item)) {}

  // Called before the main loop if the registers allow, so that it hides the load.
  DEV void move_to(const Gemm& gemm, const char* biases, u32 slab, int split_k) {
    first = slab / 2 * PANEL_ROWS + threadIdx.x % 128 / 4 * 4;
    live = live_rows(first, gemm, slab, split_k);
    bias = biases && live ? *(const float4*)(biases + first * 4) : float4{};
    __syncwarp();
  }

  // As they are stored. A format without any has a global scale for the even rows and one for the odd.
  DEV uint4 load_row_scales() const {
    constexpr int BYTES = Format::ROW_SCALE_BYTES ? 4 * Format::ROW_SCALE_BYTES : 2 * sizeof(float);
    return load_shared<BYTES>(row_scales_at + first * Format::ROW_SCALE_BYTES);
  }

  // The results for one token, which is accumulator i of the even rows.
  DEV float4 results(const Accumulators& acc, const uint4& row_scales, int i) const {
    auto scale = [&](int row) { return Decoder::row_scale(row_scales, row); };
    return {fmaf(acc[0][i], scale(0), bias.x), fmaf(acc[0][i + 2], scale(1), bias.y),
            fmaf(acc[1][i], scale(2), bias.z), fmaf(acc[1][i + 2], scale(3), bias.w)};
  }
};

template <int FEATURES>
DEV void store_singly(bool wanted, u32 live, char* to, uint2 pairs) {
#pragma unroll
  for (int f = 0; f < FEATURES; ++f)
    store_if(wanted && live >> f * (4 / FEATURES) & 1, to + 2 * f, u16((f < 2 ? pairs.x : pairs.y) >> f % 2 * 16));
}

// For a tile of `width` tokens, which is at most WIDTH. With VECTORS, a token's features leave in one store. That needs
// each thread's four rows to be all live or all dead: N is a multiple of 4, and the tile is not split in four.
template <class Activation, bool GATED, bool VECTORS, int WIDTH, class Decoder>
DEV void store(const Accumulators& acc, const Rows<Decoder>& rows, const GemmArgs& args, const Gemm& gemm, int width) {
  constexpr int FEATURES = GATED ? 2 : 4;
  char* out = gemm.out + rows.first / 4 * FEATURES * 2;
  const u32 stride = gemm.out_stride, limit = rows.live ? args.routes : 0;
  const uint4 row_scales = rows.load_row_scales();
  uint4 routes[WIDTH / 8];
  auto load_routes = [&](int from, int to) {  // well ahead of their use: a load queues behind the stores
#pragma unroll
    for (int j = from; j < min(to, WIDTH / 8); ++j)
      routes[j] = load_shared<8>(rows.routes_at + j * 32 + threadIdx.x % 4 * 8);
  };
  load_routes(0, 2);
#pragma unroll
  for (int j = 0; j < WIDTH / 8; ++j) {
    if ((j == 1 || j % 2 == 0) && j > 0 && j * 8 >= width) break;  // past the width, routes are out of range anyway
    if (j == 1) load_routes(2, 6);
    if (j % 4 == 2) load_routes(j + 4, j + 8);
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const u32 route = word(routes[j], t);
      const float4 results = rows.results(acc, row_scales, j * 4 + t);
      float v[4] = {results.x, results.y, results.z, results.w};
#pragma unroll
      for (int f = 0; f < FEATURES; ++f) v[f] = activate<Activation, GATED>(v + f * (4 / FEATURES), args.constants);
      const uint2 rounded = {round_pair<Element>(v[0], v[1]), round_pair<Element>(v[2], v[3])};
      char* to = row_address(out, route, stride);
      if constexpr (VECTORS && GATED) store_if(route < limit, to, rounded.x);
      else if constexpr (VECTORS) store_if(route < limit, to, rounded);
      else store_singly<FEATURES>(route < limit, rows.live, to, rounded);
    }
  }
}
