// The dense GEMM: out = x @ weights.T + bias. The host knows the shape of the work (pipeline/dense_work.cuh), so it
// needs no plan and no queue. If blocks share a tile's K, its parts are added up by
//   - those blocks, if each tile is one cluster's (WGMMA only); or
//   - sum_partials.cuh, which costs microseconds, but lets shares cross the tiles' edges and so fill any number of SMs.
#pragma once
#include "epilogue/partial_sums.cuh"
#include "epilogue/split_sums.cuh"
#include "pipeline/block.cuh"

// Asked for while the previous kernel ends. That kernel might still write the weights, which a prefetch can bear.
// More would delay the first stage of a block that starts late.
constexpr int PREFETCHED_STAGES = 4;

DEV void prefetch_weights(const Gemm& gemm, const WorkItem& item) {
  constexpr int K_TILE_BYTES = 2 * SUBTILE_BYTES<FirstDecoder::Format>;
  const int lane = lane_index(), panel = item.first_slab / 2 + lane % 2, k_tile = item.first_k_tile + lane / 2;
  const bool wanted = lane / 2 < min(item.tile_stages, PREFETCHED_STAGES) * item.split_k && k_tile < gemm.k_tiles();
  if (wanted && panel * 2 < item.end_slab && item.first_slab % 2 == 0)
    prefetch_bulk(gemm.weights + ((u64)panel * gemm.k_tiles() + k_tile) * K_TILE_BYTES, K_TILE_BYTES);
  __syncwarp();
}

// An item is one tile, or this block's share of one. Its `chunk` is the tile's number.
DEV void schedule_dense(const DenseArgs& args) {
  const Gemm& gemm = args.gemm();
  const int tokens = args.tokens(), width = args.width, split_k = args.split_k, slabs = tile_slabs(split_k);
  u32 tile = args.share ? blockIdx.x * args.share / args.period : blockIdx.x;
  int first_stage = args.share ? blockIdx.x * args.share - tile * args.period : 0;
  int left = args.share ? args.share : args.tile_stages;
  ItemQueue queue;
  for (LoaderRing ring; tile < args.tiles && left > 0; first_stage = 0) {
    const int chunk = tile < args.chunk_tiles ? 0 : tile / args.chunk_tiles, first_token = chunk * width;
    const int slab = (tile - chunk * args.chunk_tiles) * slabs, stages = min((int)args.tile_stages - first_stage, left);
    const WorkItem item = {.tokens = min(width, tokens - first_token), .first_slot = first_token, .chunk = (int)tile,
                           .split_k = split_k, .tile_stages = stages, .first_slab = slab,
                           .end_slab = min(slab + slabs, 2 * gemm.panels()), .stages = stages,
                           .first_k_tile = first_stage * split_k};
    queue.push(item);
    load_weights(ring, gemm, item, tokens > width);
    queue.wait_for_room();
    if (args.share) ++tile, left -= args.period - first_stage;
    else tile += gridDim.x;
  }
  start_next_kernel();  // not before, or its prefetch would compete with these loads
  queue.push({});
}

DEV void consume_dense(const DenseArgs& args) {
  const int warpgroup = uniform(threadIdx.x / 128);
  const Gemm& gemm = args.gemm();
  Ring ring;
  if (uniform(threadIdx.x / 32) == 2) prefetch_weights(gemm, ItemQueue().front());
  wait_for_previous_kernel();  // for the bias: the first item is listed early, so that the token loaders get ready
  for (ItemQueue queue;; queue.pop()) {
    const WorkItem item = queue.front();
    if (!item.tokens) return;
    const int width = item.width(), split_k = item.split_k, slab = item.first_slab + (split_k == 1 ? warpgroup * 2 : 0);
    Rows<FirstDecoder> rows(queue.epilogue_data(), item);
    rows.move_to(gemm, nullptr, slab, split_k);
    rows.bias = args.share ? float4{} : args.bias_from(rows.first);  // whoever adds up the parts adds it
    __syncwarp();
    queue.wait_for_epilogue_data();

    Accumulators acc;
    with_width(width, [&]<int WIDTH>() {
      multiply<FirstDecoder, WIDTH>(acc, ring, warpgroup, split_k, item.tile_stages, item.tile_stages, [] {});
    });
    if (split_k > 1) add_split_tile(acc, ring, warpgroup, split_k, width);
    warp_arrive(ring.empty());
    if (args.cluster > 1) sync_threads_named<CONSUMER_THREADS>();  // the sums replace the stages
    if (slab >= item.end_slab || (split_k > 1 && warpgroup == 1)) continue;

    apply_token_scales<MAX_WIDTH>(acc, queue.epilogue_data(), width);
    const bool vectors = split_k < 4 && gemm.n % 4 == 0;
    float4* partial = args.cluster > 1 ? (float4*)shared_memory().ring
                                       : args.partials + (u64)(blockIdx.x + item.chunk) * partial_size(args);
    if (args.share) store_partial(acc, rows, partial, partial_threads(args), width);
    else if (vectors) store<identity, false, true, MAX_WIDTH>(acc, rows, args.common, gemm, width);
    else store<identity, false, false, MAX_WIDTH>(acc, rows, args.common, gemm, width);
    __syncwarp();
  }
}

DEV void run_dense(const DenseArgs& args) {
  run_block(args.common, [&] { schedule_dense(args); }, [&]() __attribute__((always_inline)) {  // as in gemm.cuh
    consume_dense(args);
    if constexpr (WGMMA) {
      if (args.cluster > 1) add_partials_in_cluster(args);
    }
  });
}
