// The most that mma.sync can do: a loop of nothing else, on operands that stay in registers.
#include "ptx/mma.cuh"

constexpr int FRAGMENTS = 2, EIGHTS = 8;  // of rows and of tokens: the accumulators of a tile of 64 tokens

struct MultiplyArgs {
  const uint4* operands;  // pairs of BF16, six for each thread. They must be random: zeros draw less power.
  float* sums;            // one for each thread
  int rounds;
};

extern "C" __global__ void __launch_bounds__(256) tetrad_multiply_only(const MultiplyArgs args) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  const uint4* own = args.operands + thread * (FRAGMENTS + EIGHTS / 2);
  uint4 weights[FRAGMENTS], tokens[EIGHTS / 2];
  for (uint4& each : weights) each = *own++;
  for (uint4& each : tokens) each = *own++;
  float sums[FRAGMENTS * EIGHTS][4] = {};
#pragma unroll 4
  for (int round = 0; round < args.rounds; ++round) {
#pragma unroll
    for (int i = 0; i < FRAGMENTS * EIGHTS; ++i) {
      const uint4 &a = weights[i / EIGHTS], &b = tokens[i % EIGHTS / 2];
      mma<Bf16>(sums[i], {a.x, a.y, a.z, a.w}, word(b, i % 2 * 2), word(b, i % 2 * 2 + 1));
    }
  }
  float total = 0;
  for (const auto& each : sums) total += each[0] + each[1] + each[2] + each[3];
  args.sums[thread] = total;
}
