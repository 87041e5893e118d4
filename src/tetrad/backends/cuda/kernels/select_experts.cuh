// A router's choice in a launch of its own, with a block for each token.
#pragma once
#include "routing/choice.cuh"

extern "C" __global__ void __launch_bounds__(MAX_SELECT_THREADS) tetrad_select_experts(const SelectArgs args) {
  start_next_kernel();
  wait_for_previous_kernel();
  const Choice choice = choose_experts(args, blockIdx.x);
  if (threadIdx.x < 32) store_choice(args, blockIdx.x, choice);
}
