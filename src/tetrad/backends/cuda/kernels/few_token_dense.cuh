// A dense GEMM for a few tokens, which are its one bundle. strips/strip.cuh has the words.
#pragma once
#include "strips/block_sums.cuh"

DEV float dense_bias(const StripArgs& args, u32 row) {
  if (!args.bias) return 0;
  return args.bias_is_fp32 ? ((const float*)args.bias)[row] : widen<Element>(((const u16*)args.bias)[row], 0);
}

DEV void few_token_dense(const StripArgs& args) {
  start_next_kernel();
  const Share share(args, blockIdx.x, args.parts, false);
  Stream<FirstDecoder> stream(args, share);
  stream.prefetch(args.gemm.weights);

  wait_for_previous_kernel();
  stream.open(args.gemm.weights);
  keep_products(args, share, stream.run([&](u32 column) { return column < args.tokens ? column : NO_ROUTE; }));

  add_up(args, blockIdx.x, args.tokens, args.parts.value, [&](u32 token, u32 row, float2 total) {
    u16* out = (u16*)row_address(args.gemm.out, token, args.gemm.out_stride);
    out[row] = round_pair<Element>(total.x + dense_bias(args, row), 0);
    if (row + 1 < args.gemm.n) out[row + 1] = round_pair<Element>(total.y + dense_bias(args, row + 1), 0);
  });
}
