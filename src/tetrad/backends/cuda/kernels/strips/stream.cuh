// A warp's run of steps for one bundle. It keeps the copies for the next few under way in a ring, and waits for no
// other warp.
#pragma once
#include "ptx/mma.cuh"
#include "ptx/threads.cuh"
#include "strips/loaders.cuh"

// A bundle's products in one thread: its quad's two rows, for the columns 2 * (lane % 4) and the next.
struct Products { float2 of_column[2]; };

DEV u32 own_column(u32 i) { return threadIdx.x % 4 * 2 + i; }

constexpr u32 MIN_STAGES = 2, MAX_STAGES = 4;

template <class Decoder>
class Stream {
  using Format = typename Decoder::Format;
  using Sums = float[2][4];  // two, so that an mma.sync need not wait for the one before

  const StripArgs& args;
  const Share share;
  const u32 ring = uniform(shared_address(dynamic_shared()) + share.warp / 4 * args.memory.ring_bytes);
  const u32 first_steps = min(share.steps, args.stages);
  WeightLoader<Format> weights;
  TokenLoader<Format> tokens;
  const u32 row = kept(share.strip.even_row(threadIdx.x % 32 / 4));
  const u32 line = kept(x_line(threadIdx.x % 8) + threadIdx.x % 32 / 8 * 16);  // for load_matrices
  const SubtileOffsets subtile = own_operands();
  uint4 row_scales;  // of the quad's two rows, as they are stored
  float2 bias;

 public:
  DEV Stream(const StripArgs& args, const Share& share)
      : args(args), share(share), weights(args, share), tokens(args, share) {}

  DEV void prefetch(const char* expert) {
    weights.enter(expert);
    weights.prefetch_first(min(share.steps, args.prefetched_steps));
  }

  // Requests the first steps' weights, which need nothing of x.
  DEV void open(const char* expert) {
    weights.enter(expert);
#pragma unroll
    for (u32 step = 0; step < MAX_STAGES; ++step) {
      if (step > 0 && step >= first_steps) break;
      weights.request(stage_of(step), step);
    }
    weights.advance(args.stages);

    constexpr int ROW_BYTES = Format::ROW_SCALE_BYTES;  // a format without any has two global scales
    constexpr int PAIR_BYTES = 2 * (ROW_BYTES ? ROW_BYTES : sizeof(float));
    row_scales = load_global<PAIR_BYTES>(expert + (args.body_bytes + row * ROW_BYTES));
    const char* own_bias = expert + (args.body_bytes + args.gemm.bias_offset + row * (u32)sizeof(float));
    bias = args.gemm.bias_offset && share.part == 0 ? *(const float2*)own_bias : float2{};
  }

  // After `open`. row_of(column) is that column's row of x, or NO_ROUTE.
  // The products include all scales, and in the first part the bias.
  template <class RowOf>
  DEV Products run(RowOf row_of) {
    const u32 x_row = row_of(tokens.column());
    tokens.enter(row_address(args.gemm.x, x_row, args.gemm.x_stride), x_row != NO_ROUTE);
#pragma unroll
    for (u32 step = 0; step < MAX_STAGES; ++step) {
      if (step >= MIN_STAGES && step >= args.stages) break;
      if (step == 0 || step < first_steps) tokens.request(stage_of(step), step);
      end_copy_group();
    }
    tokens.advance(args.stages);
    const float token_scales[2] = {token_scale<Input>(row_of(own_column(0))),
                                   token_scale<Input>(row_of(own_column(1)))};

    const u32 ring_end = ring + args.memory.ring_bytes;
    Sums sums = {};
    u32 stage = ring, left = share.steps;
#pragma unroll 1
    do {
      wait_for_oldest_stage();
      __syncwarp();
      multiply(stage, sums);
      __syncwarp();
      if (left > args.stages) {
        weights.request(stage, 0), tokens.request(stage, 0);
        weights.advance(1), tokens.advance(1);
      }
      end_copy_group();
      stage += args.memory.stage_bytes;
      if (stage == ring_end) stage = ring;
    } while (--left);

    Products products;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float even = (sums[0][i] + sums[1][i]) * token_scales[i];
      const float odd = (sums[0][i + 2] + sums[1][i + 2]) * token_scales[i];
      products.of_column[i] = {fmaf(even, Decoder::row_scale(row_scales, 0), bias.x),
                               fmaf(odd, Decoder::row_scale(row_scales, 1), bias.y)};
    }
    return products;
  }

 private:
  // The instruction takes only a constant.
  DEV void wait_for_oldest_stage() const {
    wait_for_copy_groups<3>();
    if (args.stages <= 3) wait_for_copy_groups<2>();
    if (args.stages <= 2) wait_for_copy_groups<1>();
  }

  DEV u32 stage_of(u32 step) const { return ring + step * args.memory.stage_bytes; }

  // Unless a decoder takes other lanes' codes, a lane reads those that it has copied.
  DEV SubtileOffsets own_operands() const {
    const SubtileOffsets all = Decoder::offsets(0);
    return {Input::CONVERTED ? kept(all.codes) : weights.to.codes, kept(all.scales), all.origins};
  }

  // Columns beyond the bundle's routes multiply whatever some line holds, and reach no other column.
  DEV u32 x_line(u32 column) const {
    return lines_start<Format>(args, share) + min(column, args.width - 1) * X_LINE_BYTES;
  }

  template <class Kind>
  DEV float token_scale(u32 x_row) const {
    if constexpr (Kind::CONVERTED) {
      const char* at = row_address(args.gemm.x + Kind::token_scale_offset(args.gemm.k), x_row, args.gemm.x_stride);
      if (x_row != NO_ROUTE) return *(const float*)at;
    }
    return 1;
  }

  DEV void multiply(u32 stage, Sums& sums) const {
    Decoder decoder;
    typename Decoder::Codes codes[2];
    auto load = [&](int half) {
      decoder.load_scales(stage, subtile, half);
      codes[half] = Decoder::load_codes(stage, subtile, half);
    };
    load(0);
#pragma unroll
    for (int pair = 0; pair < Decoder::STEPS / 2; ++pair) {
      if (pair == (Decoder::BY_HALVES ? Decoder::STEPS / 4 : 0)) load(1);
      const uint4 x = load_matrices(stage + line + pair * 64);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        u32 a[4];
        decoder.decode(codes, pair * 2 + i, a);
        mma<typename Decoder::Operand>(sums[i], a, word(x, i * 2), word(x, i * 2 + 1));
      }
    }
  }
};
