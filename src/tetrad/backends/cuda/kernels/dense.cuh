// The dense GEMM: out = x @ weights.T + bias. The host knows the shape of the work, so it needs no plan and no queue.
//
// Tokens are cut into chunks of equal width. Tiles are numbered along the rows of one chunk, then of the next. Either
//   - blocks take turns at whole tiles, and store their results; or
//   - the stages of all tiles are cut into equal shares, one per block, whatever the tiles' edges. Block b writes its
//     FP32 sums for tile t to slot b + t of `partials`, and sum_partials adds a tile's slots in order.
#pragma once
#include "block.cuh"

struct DenseArgs {
  GemmArgs gemm;  // of one GEMM, with no plan and no sorted ids
  const void* bias;
  float* partials;  // [slot][token][row of the tile]; null: whole tiles
  int wide_bias;    // FP32, not the activations' type
  int width;        // of a chunk
  int split;        // at most 2 with partials
  int share;        // stages

  DEV const Gemm& matrix() const { return gemm.gemms[0]; }
  DEV int steps() const { return ceil_div(matrix().depth(), split); }
  DEV int chunk_tiles() const { return ceil_div(matrix().panels() * split, 2); }
  DEV int tile_rows() const { return tile_slabs(split) * PANEL_ROWS / 2; }
  DEV float* slot(int block, int tile) const { return partials + (u64)(block + tile) * width * tile_rows(); }

  DEV float4 bias_of(int first) const {
    auto of = [&](int row) {
      if (!bias || row >= matrix().n) return 0.f;
      return wide_bias ? ((const float*)bias)[row] : widen<FP16>(((const u16*)bias)[row], 0);
    };
    return {of(first), of(first + 1), of(first + 2), of(first + 3)};
  }
};

// Asked for while the previous kernel ends. That kernel might still write the weights, which a prefetch can bear.
constexpr int PREFETCHED_STAGES = 8;

DEV void prefetch_weights(const Gemm& gemm, const Item& item) {
  const int panel = item.slab / 2 + lane_index(), pieces = min(item.steps, PREFETCHED_STAGES) * item.split;
  if (panel * 2 < item.end_slab && item.slab % 2 == 0)
    prefetch_bulk(gemm.weights + ((u64)panel * gemm.depth() + item.skipped) * 2 * PIECE_BYTES,
                  min(pieces, gemm.depth() - item.skipped) * 2 * PIECE_BYTES);
  __syncwarp();
}

// An item's `chunk` is its tile's number.
DEV void schedule_dense(const DenseArgs& args) {
  const Gemm& gemm = args.matrix();
  const int tokens = args.gemm.routes, steps = args.steps(), chunk_tiles = args.chunk_tiles();
  const int tiles = ceil_div(tokens, args.width) * chunk_tiles, slabs = tile_slabs(args.split);
  int tile = args.partials ? blockIdx.x * args.share / steps : blockIdx.x;
  int step = args.partials ? blockIdx.x * args.share % steps : 0, left = args.partials ? args.share : steps;
  ItemQueue queue;
  for (LoaderRing ring; tile < tiles && left > 0; step = 0) {
    const int first = tile / chunk_tiles * args.width, slab = tile % chunk_tiles * slabs;
    const int mine = min(steps - step, left);
    const Item item = {min(args.width, tokens - first), first, tile, 0, 0, args.split, mine,
                       slab, min(slab + slabs, 2 * gemm.panels()), mine, step * args.split};
    if (queue.index == 0) prefetch_weights(gemm, item), wait_for_previous_kernel();
    queue.push(item);
    load_weights(ring, gemm, item, tokens > args.width);
    queue.wait_for_room();
    if (args.partials) ++tile, left -= mine;
    else tile += gridDim.x;
  }
  queue.push({});
}

DEV void store_partial(const Accumulators& acc, const Rows& rows, const Item& item, const DenseArgs& args) {
  const int token = threadIdx.x % 4 * 2, stride = args.tile_rows();
  float* to = args.slot(blockIdx.x, item.chunk) + token * stride + (rows.first & stride - 1);
#pragma unroll
  for (int j = 0; j < WIDTHS; ++j) {
    if (j * 8 >= item.count) break;
#pragma unroll
    for (int t = 0; t < 2; ++t)
      if (j * 8 + token + t < item.count) *(float4*)(to + (j * 8 + t) * stride) = rows.results(acc, j * 4 + t);
  }
}

DEV void consume_dense(const DenseArgs& args) {
  const int group = uniform(threadIdx.x / 128);
  const Gemm& gemm = args.matrix();
  Ring ring;
  for (ItemQueue queue;; queue.pop()) {
    const Item item = queue.front();
    if (!item.count) return;
    const int width = item.width(), split = item.split, slab = item.slab + (split == 1 ? group * 2 : 0);
    Rows rows;
    rows.move_to(gemm, gemm.factors(0), slab, split);
    rows.bias = args.partials ? float4{} : args.bias_of(rows.first);
    __syncwarp();
    Accumulators acc;
    with_width(width, [&]<int WIDTH>() { multiply<WIDTH>(acc, ring, group, split, item.steps, item.steps, [] {}); });
    if (split > 1) reduce_split(acc, ring, group, split, width);
    warp_arrive(ring.empty());
    if (slab >= item.end_slab || (split > 1 && group == 1)) continue;
    const Routes routes(args.gemm, item);
    const bool vector = split < 4 && gemm.n % 4 == 0;
    if (args.partials) store_partial(acc, rows, item, args);
    else if (vector) store<identity, false, true, MAX_WIDTH>(acc, rows, routes, args.gemm, gemm, width);
    else store<identity, false, false, MAX_WIDTH>(acc, rows, routes, args.gemm, gemm, width);
    __syncwarp();
  }
}

DEV void run_dense(const DenseArgs& args) {
  run_block(args.gemm, [&] { schedule_dense(args); }, [&] { consume_dense(args); });
}

constexpr int SUM_THREADS = 128;

// One thread per four features of a token.
extern "C" __global__ void __launch_bounds__(SUM_THREADS) sum_partials(const __grid_constant__ DenseArgs args) {
  start_next_kernel();
  const Gemm& gemm = args.matrix();
  const u32 quads = ceil_div(gemm.n, 4), index = blockIdx.x * blockDim.x + threadIdx.x;
  const u32 token = index / quads, row = index % quads * 4, rows = args.tile_rows(), steps = args.steps();
  const u32 tile = token / args.width * args.chunk_tiles() + row / rows;
  const int first = tile * steps / args.share, parts = ((tile + 1) * steps - 1) / args.share - first + 1;
  const float* from = args.slot(first, tile) + token % args.width * rows + row % rows;
  char* to = row_address(gemm.out, token, gemm.out_stride) + row * 2;
  wait_for_previous_kernel();
  if (token >= args.gemm.routes) return;

  constexpr int IN_FLIGHT = 10;
  const float4 bias = args.bias_of(row);
  float4 sum = {};
  for (int base = 0; base < parts; base += IN_FLIGHT) {
    float4 part[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      part[i] = base + i < parts ? __ldcs((const float4*)(from + (base + i) * args.width * rows)) : float4{};
#pragma unroll
    for (const float4& each : part) sum = {sum.x + each.x, sum.y + each.y, sum.z + each.z, sum.w + each.w};
  }
  const uint2 rounded = {round_pair<FP16>(sum.x + bias.x, sum.y + bias.y),
                         round_pair<FP16>(sum.z + bias.z, sum.w + bias.w)};
  store_if(gemm.n % 4 == 0, to, rounded);
#pragma unroll
  for (int f = 0; f < 4; ++f)
    store_if(gemm.n % 4 && row + f < gemm.n, to + 2 * f, u16((f < 2 ? rounded.x : rounded.y) >> f % 2 * 16));
}
