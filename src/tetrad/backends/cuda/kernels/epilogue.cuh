// From accumulators to memory. A thread holds four adjacent rows of the weights for two of every eight tokens: four
// features, or the gate and up values of two. So factor, bias and activation need no exchange between threads.
#pragma once
#include "multiply.cuh"

// Adds up the parts of a split tile in consumer 0, in a fixed order, through the token bytes of the last stage.
// A quarter tile has one slab, and its sum ends up in both accumulators.
DEV void reduce_split(Accumulators& acc, const Ring& ring, int group, int split, int width) {
  constexpr int EIGHTS = MAX_SPLIT_TOKENS / 2 / 8;
  float4* parts = (float4*)(shared_memory().ring + ring.begin + STAGE_TOKENS) + threadIdx.x % 128;
  sync_threads_named<CONSUMER_THREADS>();
  if (group == 1) {
#pragma unroll
    for (int i = 0; i < EIGHTS * 2; ++i) {
      if (i * 4 == width) break;
      const float* mine = acc[i % 2] + i / 2 * 4;
      parts[i * 128] = {mine[0], mine[1], mine[2], mine[3]};
    }
  }
  sync_threads_named<CONSUMER_THREADS>();
  if (group == 1) return;
#pragma unroll
  for (int j = 0; j < EIGHTS; ++j) {
    if (j * 8 == width) break;
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      const float4 theirs = parts[(j * 2 + slab) * 128];
      float* mine = acc[slab] + j * 4;
      mine[0] += theirs.x, mine[1] += theirs.y, mine[2] += theirs.z, mine[3] += theirs.w;
    }
    if (j < EIGHTS / 2 && split == 4) {
#pragma unroll
      for (int i = j * 4; i < j * 4 + 4; ++i) acc[0][i] = acc[1][i] = acc[0][i] + acc[1][i];
    }
  }
}

// With FP8, undoes the tokens' scales. They are powers of two, so this rounds nothing.
template <int WIDTH>
DEV void scale_tokens(Accumulators& acc, const Notes& notes, int width) {
#pragma unroll
  for (int j = 0; j < FP8 * WIDTH / 8; ++j) {
    if (j % 4 == 2 && j * 8 >= width) break;
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const float scale = __uint_as_float(load_shared<4>(notes.token_scale(j * 8 + threadIdx.x % 4 * 2 + t)).x);
#pragma unroll
      for (int row = 0; row < 4; ++row) acc[row / 2][j * 4 + row % 2 * 2 + t] *= scale;
    }
  }
}

// A thread's four rows of a tile.
struct Rows {
  u32 routes_at, factors_at;  // in shared memory; of token 0 and of row 0
  u32 first;
  u32 live;  // bit i: row first + i is in the matrix and in the tile
  float4 bias;

  DEV Rows(const Notes& notes, const Item& item)
      : routes_at(shared_address(notes.routes)), factors_at(notes.factors_of_row_0(item)) {}

  DEV static u32 live_from(int first, const Gemm& gemm, u32 slab, int split) {
    return (1 << min(max(gemm.n - first, 0), 4)) - 1 & (split == 4 ? 3 << slab % 2 * 2 : 15);
  }

  // Called before the main loop, which hides the load.
  DEV void move_to(const Gemm& gemm, const char* biases, u32 slab, int split) {
    first = slab / 2 * PANEL_ROWS + threadIdx.x % 128 / 4 * 4;
    live = live_from(first, gemm, slab, split);
    bias = biases && live ? *(const float4*)(biases + first * 4) : float4{};
    __syncwarp();
  }

  DEV Factors factors() const { return Factors(factors_at + first * Factors::ROW_BYTES); }

  // The results for one token, which is accumulator i of the even rows.
  DEV float4 results(const Accumulators& acc, const Factors& factors, int i) const {
    return {fmaf(acc[0][i], factors.of(0), bias.x), fmaf(acc[0][i + 2], factors.of(1), bias.y),
            fmaf(acc[1][i], factors.of(2), bias.z), fmaf(acc[1][i + 2], factors.of(3), bias.w)};
  }
};

template <int FEATURES>
DEV void store_singly(bool wanted, u32 live_rows, char* to, uint2 pairs) {
#pragma unroll
  for (int f = 0; f < FEATURES; ++f)
    store_if(wanted && live_rows >> f * (4 / FEATURES) & 1, to + 2 * f, u16((f < 2 ? pairs.x : pairs.y) >> f % 2 * 16));
}

// With VECTOR, the thread's rows are all live or all dead, and a token's features leave in one store.
template <class Activation, bool GATED, bool VECTOR, int WIDTH>
DEV void store(const Accumulators& acc, const Rows& rows, const GemmArgs& args, const Gemm& gemm, int width) {
  constexpr int FEATURES = GATED ? 2 : 4;
  char* out = gemm.out + rows.first / 4 * FEATURES * 2;
  const u32 stride = gemm.out_stride, limit = rows.live ? args.routes : 0;
  const Factors factors = rows.factors();
  uint4 to_rows[WIDTH / 8];
  auto fetch_rows = [&](int from, int to) {  // well ahead of their use: a load queues behind the stores
#pragma unroll
    for (int j = from; j < min(to, WIDTH / 8); ++j)
      to_rows[j] = load_shared<8>(rows.routes_at + j * 32 + threadIdx.x % 4 * 8);
  };
  fetch_rows(0, 2);
#pragma unroll
  for (int j = 0; j < WIDTH / 8; ++j) {
    if ((j == 1 || j % 2 == 0) && j > 0 && j * 8 >= width) break;
    if (j == 1) fetch_rows(2, 6);
    if (j % 4 == 2) fetch_rows(j + 4, j + 8);
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const u32 row = word(to_rows[j], t);
      const float4 results = rows.results(acc, factors, j * 4 + t);
      float v[4] = {results.x, results.y, results.z, results.w};
#pragma unroll
      for (int f = 0; f < FEATURES; ++f) v[f] = activate<Activation, GATED>(v + f * (4 / FEATURES), args.constants);
      const uint2 rounded = {round_pair<FP16>(v[0], v[1]), round_pair<FP16>(v[2], v[3])};
      char* to = row_address(out, row, stride);
      if constexpr (VECTOR && GATED) store_if(row < limit, to, rounded.x);
      else if constexpr (VECTOR) store_if(row < limit, to, rounded);
      else store_singly<FEATURES>(row < limit, rows.live, to, rounded);
    }
  }
}
