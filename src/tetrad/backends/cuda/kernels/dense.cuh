// The dense GEMM: out = x @ weights.T + bias. The host knows the shape of the work, so it needs no plan and no queue.
//
// Tokens are cut into chunks of equal width. Tiles are numbered along the rows of one chunk, then of the next.
// With enough of them, blocks take turns at whole tiles. Otherwise K is cut too: the tiles' stages are laid end to end,
// `period` apart, and each block takes the next `share`. A tile's parts are added up (partials.cuh) by
//   - its own blocks, if each tile is one cluster's (WGMMA only); or
//   - a second kernel, which costs microseconds, but lets shares cross the tiles' edges and so fill any number of SMs.
#pragma once
#include "block.cuh"
#include "partials.cuh"

// Asked for while the previous kernel ends. That kernel might still write the weights, which a prefetch can bear.
// More would delay the first stage of a block that starts late.
constexpr int PREFETCHED_STAGES = 4;

DEV void prefetch_weights(const Gemm& gemm, const Item& item) {
  const int lane = lane_index(), panel = item.slab / 2 + lane % 2, piece = item.skipped + lane / 2;
  const bool wanted = lane / 2 < min(item.steps, PREFETCHED_STAGES) * item.split && piece < gemm.depth();
  if (wanted && panel * 2 < item.end_slab && item.slab % 2 == 0)
    prefetch_bulk(gemm.weights + ((u64)panel * gemm.depth() + piece) * 2 * PIECE_BYTES, 2 * PIECE_BYTES);
  __syncwarp();
}

// An item's `chunk` is its tile's number.
DEV void schedule_dense(const DenseArgs& args) {
  const Gemm& gemm = args.matrix();
  const int tokens = args.gemm.routes, width = args.width, split = args.split, slabs = tile_slabs(split);
  u32 tile = args.share ? blockIdx.x * args.share / args.period : blockIdx.x;
  int step = args.share ? blockIdx.x * args.share - tile * args.period : 0, left = args.share ? args.share : args.steps;
  ItemQueue queue;
  for (LoaderRing ring; tile < args.tiles && left > 0; step = 0) {
    const int chunk = tile < args.chunk_tiles ? 0 : tile / args.chunk_tiles, first = chunk * width;
    const int slab = (tile - chunk * args.chunk_tiles) * slabs, steps = min((int)args.steps - step, left);
    const Item item = {min(width, tokens - first), first, (int)tile, 0, 0, split, steps,
                       slab, min(slab + slabs, 2 * gemm.panels()), steps, step * split};
    queue.push(item);
    load_weights(ring, gemm, item, tokens > width);
    queue.wait_for_room();
    if (args.share) ++tile, left -= args.period - step;
    else tile += gridDim.x;
  }
  start_next_kernel();  // not before, or its prefetch would compete with these loads
  queue.push({});
}

DEV void consume_dense(const DenseArgs& args) {
  const int group = uniform(threadIdx.x / 128);
  const Gemm& gemm = args.matrix();
  Ring ring;
  if (uniform(threadIdx.x / 32) == 2) prefetch_weights(gemm, ItemQueue().front());
  wait_for_previous_kernel();  // for the bias: the first item is listed early, so that the gatherers get ready
  for (ItemQueue queue;; queue.pop()) {
    const Item item = queue.front();
    if (!item.count) return;
    const int width = item.width(), split = item.split, slab = item.slab + (split == 1 ? group * 2 : 0);
    Rows rows(queue.notes(), item);
    rows.move_to(gemm, nullptr, slab, split);
    rows.bias = args.share ? float4{} : args.bias_of(rows.first);
    __syncwarp();
    queue.wait_for_notes();
    Accumulators acc;
    with_width(width, [&]<int WIDTH>() { multiply<WIDTH>(acc, ring, group, split, item.steps, item.steps, [] {}); });
    if (split > 1) reduce_split(acc, ring, group, split, width);
    warp_arrive(ring.empty());
    if (args.cluster > 1) sync_threads_named<CONSUMER_THREADS>();  // the sums replace the stages
    if (slab >= item.end_slab || (split > 1 && group == 1)) continue;
    scale_tokens<MAX_WIDTH>(acc, queue.notes(), width);
    const bool vector = split < 4 && gemm.n % 4 == 0;
    float4* slot = args.cluster > 1 ? (float4*)shared_memory().ring
                                    : args.partials + (u64)(blockIdx.x + item.chunk) * args.slot_size();
    if (args.share) store_partial(acc, rows, slot, args.tile_threads(), width);
    else if (vector) store<identity, false, true, MAX_WIDTH>(acc, rows, args.gemm, gemm, width);
    else store<identity, false, false, MAX_WIDTH>(acc, rows, args.gemm, gemm, width);
    __syncwarp();
  }
}

DEV void run_dense(const DenseArgs& args) {
  run_block(args.gemm, [&] { schedule_dense(args); }, [&] {
    consume_dense(args);
    if constexpr (WGMMA) {
      if (args.cluster > 1) sum_in_cluster(args);
    }
  });
}
