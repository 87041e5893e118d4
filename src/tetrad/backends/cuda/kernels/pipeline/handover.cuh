// How a chunk's intermediate gets from a layer's first GEMM to its second, within one launch.
//
// Each chunk has a counter. The first GEMM's warps add to it as they store, and the second's token loaders wait for it.
// If the input kind converts its rows, that needs whole rows. So *conversion items* lie between the two GEMMs in the
// queue: they wait for the counter, convert some tokens, and add those to it.
//
// Every wait is for items earlier in the queue, which running blocks hold. So the kernel ends however few are resident.
#pragma once
#include "pipeline/shared_memory.cuh"

// The counter once the first GEMM has stored everything: each of a consumer's four warps counts each slab.
DEV int progress_when_stored(const GemmArgs& args) { return args.gemms[0].panels() * 2 * 4; }

DEV void add_progress(const GemmArgs& args, const WorkItem& item, int amount) {
  if (amount && elect_lane()) add_release(&args.plan->chunks()[item.chunk].progress, amount);
}

// Called by a whole warp.
DEV void wait_for_progress(const GemmArgs& args, const WorkItem& item, int wanted) {
  const int* progress = &args.plan->chunks()[item.chunk].progress;
  while (__any_sync(ALL_LANES, load_acquire(progress) < wanted)) {}
}

DEV void wait_for_intermediate(const GemmArgs& args, const WorkItem& item) {
  wait_for_progress(args, item, progress_when_stored(args) + (Input::CONVERTED ? item.tokens : 0));
}

// A conversion item has no stages. Two of its fields say which of its chunk's tokens it converts.
DEV bool is_conversion(const WorkItem& item) { return Input::CONVERTED && !item.stages; }
DEV int first_token_to_convert(const WorkItem& item) { return item.first_k_tile; }
DEV int tokens_to_convert(const WorkItem& item) { return item.tile_stages; }

// The conversion items of a launch: 2^halvings for each chunk.
struct Conversions {
  int chunks, halvings;

  // A block converts 16 tokens at a time. So chunks are halved if any has more, and again if any has over 48.
  // Lane w brings the plan's tail[w].
  DEV Conversions(int chunks, int lane, int tail) : chunks(chunks) {
    const bool some_are_wider = (lane == 16 / 8 || lane == 48 / 8) && tail < chunks;
    halvings = Input::CONVERTED ? __popc(__ballot_sync(ALL_LANES, some_are_wider)) : 0;
  }

  DEV int count() const { return chunks << halvings; }
  DEV bool has(int number) const { return number >= 0 && number >> halvings < chunks; }

  DEV WorkItem item(Plan* plan, int number) const {
    const int index = number >> halvings, part = number - (index << halvings);
    const Chunk& chunk = plan->chunks()[index];
    const int begin = chunk.tokens * part >> halvings, end = chunk.tokens * (part + 1) >> halvings;
    return {.tokens = chunk.tokens, .first_slot = chunk.first_slot, .chunk = index, .expert = chunk.expert, .gemm = 1,
            .split_k = 1, .tile_stages = end - begin, .first_slab = 0, .end_slab = 2, .stages = 0,
            .first_k_tile = begin};
  }
};

// By the consumers, with half a warp for each token.
template <class Kind>
DEV void convert_intermediate(const GemmArgs& args, const WorkItem& item, const EpilogueData& data) {
  const auto& [first, second] = args.gemms;
  const int warp = uniform(threadIdx.x / 32), tokens = tokens_to_convert(item);
  int done = 0;
  for (int token = warp * 2; token < tokens; token += CONSUMER_THREADS / 16) {
    if (!done) wait_for_progress(args, item, progress_when_stored(args));
    const int mine = token + threadIdx.x % 32 / 16;
    const u32 route = data.routes[first_token_to_convert(item) + min(mine, tokens - 1)];
    const char* row = row_address(first.out, route, first.out_stride);
    Kind::template convert_row<Element, SecondDecoder::TABLE_ORDER, 16, 4>(
        row_address((char*)second.x, route, second.x_stride), mine < tokens ? second.k : 0,
        [&](int column) { return *(const uint4*)(row + column * 2); }, largest_of_lanes<16>);
    done += min(tokens - token, 2);
    __syncwarp();
  }
  add_progress(args, item, done);
}
