// A dense GEMM for a few tokens, which are its one bundle. strips/strip.cuh has the words.
#pragma once
#include "strips/block_sums.cuh"

DEV float dense_bias(const StripArgs& args, u32 row) {
  if (!args.bias) return 0;
  return args.bias_is_fp32 ? ((const float*)args.bias)[row] : widen<Element>(((const u16*)args.bias)[row], 0);
}

template <int STAGES>
DEV void few_token_dense(const StripArgs& args) {
  __shared__ Bundle tokens;
  start_next_kernel();
  if (threadIdx.x == 0) tokens = {.routes = {0, 1, 2, 3, 4, 5, 6, 7}, .count = args.tokens};
  Stream<FirstDecoder, false, STAGES> stream(args, &tokens, Share(args, blockIdx.x, args.k_tiles.value));
  stream.weights.enter(0);
  stream.weights.prefetch_first();
  __syncthreads();

  wait_for_previous_kernel();
  stream.run([&](const Bundle&, const Products& products) { keep_products(args, tokens, products); });

  add_up_parts(args, blockIdx.x, args.tokens, [&](u32 token, u32 row, float2 total) {
    u16* out = (u16*)row_address(args.gemm.out, token, args.gemm.out_stride);
    out[row] = round_pair<Element>(total.x + dense_bias(args, row), 0);
    if (row + 1 < args.gemm.n) out[row + 1] = round_pair<Element>(total.y + dense_bias(args, row + 1), 0);
  });
}
