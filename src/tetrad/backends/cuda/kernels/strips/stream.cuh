// A warp's run of steps. It keeps the copies for the next STAGES under way in a ring, and waits for no other warp.
#pragma once
#include "ptx/mma.cuh"
#include "ptx/threads.cuh"
#include "strips/loaders.cuh"

// A bundle's products in one thread: its quad's two rows, for the bundle's routes 2 * (lane % 4) and the next.
struct Products { float2 of_route[2]; };

template <class Decoder, bool MANY, int STAGES>
class Stream {
  using Format = typename Decoder::Format;
  using Sums = float[2][4];  // two, so that an mma.sync need not wait for the one before

  struct Offsets { SubtileOffsets weights; u32 tokens; };  // of a thread's operands, in a stage

  const StripArgs& args;
  const Share share;
  const Cursor<MANY> first;
  const u32 ring = shared_address(dynamic_shared()) + share.warp / 4 * args.memory.ring_bytes;
  u32 early = 0;  // stages whose weights have been requested

 public:
  WeightLoader<Format, MANY> weights;

  DEV Stream(const StripArgs& args, const Bundle* list, const Share& share)
      : args(args), share(share), first(args, list, share), weights(args, share, first) {}

  // After weights.enter(). It needs neither x nor the bundles' routes. The first step waits for all these weights.
  DEV void request_weights_early(u32 steps) {
#pragma unroll 1
    for (; early < steps && weights.at.has_step(); ++early) weights.request(ring + early * args.memory.stage_bytes);
  }

  // Calls finish(bundle, products) after each bundle's steps. The products include the row scales, and the bias if
  // those steps include the last k-tile.
  template <class Finish>
  DEV void run(Finish finish) {
    TokenLoader<Format, MANY> tokens(args, share, first);
#pragma unroll 1
    for (u32 stage = 0; stage < STAGES; ++stage) {
      if (tokens.at.has_step()) {
        if (stage >= early) weights.request(ring + stage * args.memory.stage_bytes);
        tokens.request(ring + stage * args.memory.stage_bytes);
      }
      end_copy_group();
    }

    const SubtileOffsets subtile = Decoder::offsets(0);
    const Offsets mine = {.weights = {kept(subtile.codes), kept(subtile.scales), subtile.origins},
                          .tokens = kept(x_line(threadIdx.x % 8) + threadIdx.x % 32 / 8 * 16)};
    Sums sums = {};
    const u32 ring_end = kept(ring + args.memory.ring_bytes);
    u32 stage = ring;
#pragma unroll 1
    for (Cursor<MANY> now = first; now.has_step();) {
      wait_for_copy_groups<STAGES - 1>();
      __syncwarp();
      multiply(stage, mine, sums);
      if (now.advance()) {
        finish(*now.bundle, take_products(stage, now.k_tile == args.k_tiles.value, sums));
        now.enter_next_bundle(args);
      }
      __syncwarp();
      if (weights.at.has_step()) weights.request(stage), tokens.request(stage);
      end_copy_group();
      stage += args.memory.stage_bytes;
      if (stage == ring_end) stage -= args.memory.ring_bytes;
    }
  }

 private:
  // Columns beyond the bundle's routes multiply whatever some line holds, and reach no other column.
  DEV u32 x_line(u32 column) const {
    return own_start<Format>(args, share) + OWN_X_START + min(column, args.width - 1) * X_LINE_BYTES;
  }

  DEV void multiply(u32 stage, const Offsets& mine, Sums& sums) const {
    Decoder decoder;
    typename Decoder::Codes codes[2];
    auto load = [&](int half) {
      decoder.load_scales(stage, mine.weights, half);
      codes[half] = Decoder::load_codes(stage, mine.weights, half);
    };
    load(0);
#pragma unroll
    for (int pair = 0; pair < Decoder::STEPS / 2; ++pair) {
      if (pair == (Decoder::BY_HALVES ? Decoder::STEPS / 4 : 0)) load(1);
      const uint4 tokens = load_matrices(stage + mine.tokens + pair * 64);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        u32 a[4];
        decoder.decode(codes, pair * 2 + i, a);
        mma<typename Decoder::Operand>(sums[i], a, word(tokens, i * 2), word(tokens, i * 2 + 1));
      }
    }
  }

  // It leaves the sums at zero.
  DEV Products take_products(u32 stage, bool with_bias, Sums& sums) const {
    constexpr int QUAD_BYTES = 4 * Format::ROW_SCALE_BYTES;
    const u32 own = stage + own_start<Format>(args, share), quad = lane_index() / 4, slab = share.strip.slab();
    const uint4 stored = load_shared<QUAD_BYTES ? QUAD_BYTES : 2 * sizeof(float)>(own + quad * QUAD_BYTES);
    const float even_scale = slab ? Decoder::row_scale(stored, 2) : Decoder::row_scale(stored, 0);
    const float odd_scale = slab ? Decoder::row_scale(stored, 3) : Decoder::row_scale(stored, 1);
    uint4 bias = {};
    if (with_bias && args.gemm.bias_offset) bias = load_shared<8>(own + OWN_BIAS_START + quad * 16 + slab * 8);
    Products products;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float even = sums[0][i] + sums[1][i], odd = sums[0][i + 2] + sums[1][i + 2];
      products.of_route[i] = {fmaf(even, even_scale, __uint_as_float(bias.x)),
                              fmaf(odd, odd_scale, __uint_as_float(bias.y))};
      sums[0][i] = sums[1][i] = sums[0][i + 2] = sums[1][i + 2] = 0;
    }
    return products;
  }
};
