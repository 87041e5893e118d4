// The plan of the masked form, in which expert e owns the first counts[e] of its `capacity` slots. One thread block.
// Counts that are out of range are clamped.
#pragma once
#include "routing/runs.cuh"

struct PlanMaskedArgs {
  Plan* plan;
  const int* counts;
  int experts, capacity;
};

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) tetrad_plan_masked(const PlanMaskedArgs args) {
  wait_for_previous_kernel();
  start_next_kernel();
  for (int base = 0, listed = 0; base < args.experts; base += blockDim.x) {
    const int expert = min(base + (int)threadIdx.x, args.experts);
    const int count = expert < args.experts ? min(max(args.counts[expert], 0), args.capacity) : 0;
    listed = append_runs(args.plan, listed, expert, expert * args.capacity, count);
  }
}
