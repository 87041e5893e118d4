// A few-token gate_up for one token whose experts are not chosen yet. Every block makes the router's choice for itself,
// which is sooner done than a launch that would make it once. The first block also stores it, for down.
#pragma once
#include "few_token_layer.cuh"
#include "routing/choice.cuh"

// Unless it is told that one block for each SM will do, ptxas spills some of the choice to fit another.
#define FROM_LOGITS_LAUNCH_BOUNDS __launch_bounds__(MAX_STRIP_THREADS<FirstDecoder>, 1)

struct FromLogitsArgs {
  StripArgs strips;
  SelectArgs select;
};

template <class Activation, bool GATED>
DEV void gate_up_from_logits(const FromLogitsArgs& args) {
  run_gate_up<Activation, GATED>(args.strips, [&](u32) {
    if (blockIdx.x > 0) start_next_kernel();
    const Choice choice = choose_experts(args.select, 0);
    if (blockIdx.x == 0) {
      if (threadIdx.x < 32) {
        store_choice(args.select, 0, choice);
        __threadfence();  // down reads the choice as it starts, before it waits for this kernel
      }
      __syncthreads();
      start_next_kernel();
    }
    return threadIdx.x % 32 < args.select.top_k ? args.strips.routing.local(choice.expert) : -1;
  });
}
