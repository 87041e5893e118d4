// Rows in E4M3. unquantized.cuh explains the members, and formats/inputs/fp8.py defines the values.
//
// A quantized row is whole k-tiles of 128 codes, and then a cache line that starts with its token scale. Within a
// k-tile, any order of columns will do. So they are in the order in which the decoder's threads hold the weights:
//
//     code 32 * step + 16 * i + 4 * lane + 2 * k8 + pair
//     is column 64 * (lane / 2) + 16 * step + 8 * k8 + 4 * (lane % 2) + 2 * (i ^ lane / 2) + pair,
//     or for the table order, 32 * lane + 8 * step + 4 * i + 2 * k8 + pair
#pragma once
#include "mainloop/fp8_decoders.cuh"

struct Fp8Input {
  static constexpr int VALUE_BYTES = 1;
  static constexpr bool CONVERTED = true;
  static constexpr int MMA_SYNC_WIDTH = 0;  // Hopper's mma.sync has no FP8, and ptxas converts both sides for it

  template <class Format, class Element> using FragmentDecoder = Fp8Decoder<Format>;
  template <class Format, class Element> using TableDecoder = Fp8TableDecoder<Format>;

  DEV static u32 token_scale_offset(int k) { return ceil_div(k, SUBTILE_COLUMNS) * SUBTILE_COLUMNS; }

  // THREADS threads share a row of k columns. Each holds up to STEPS steps of 32 columns, and reads any others twice.
  // read(column) gives 8 values of Element, and largest_of(value) the largest that any of those threads has.
  template <class Element, bool TABLE_ORDER, int THREADS, int STEPS, class Read, class Largest>
  DEV static void convert_row(char* out, int k, Read read, Largest largest_of) {
    const int thread = threadIdx.x % THREADS, steps = token_scale_offset(k) / 32;
    uint4 held[STEPS][4];  // [step][lane / 2 * 2 + k8], or for the table order [step][lane]
    auto hold = [&](int first) {
#pragma unroll
      for (int i = 0; i < STEPS * 4; ++i) {
        const int step = first + i / 4 * THREADS;
        const int within = TABLE_ORDER ? step % 4 * 8 + i % 4 * 32 : step % 4 * 16 + i % 4 / 2 * 64 + i % 2 * 8;
        const int column = step / 4 * SUBTILE_COLUMNS + within;
        held[i / 4][i % 4] = column < k ? read(column) : uint4{};
      }
    };

    constexpr u32 MAGNITUDES = in_both_halves(0x7fff);
    u32 largest = 0;  // compared as integers, among which a NaN is above everything
    int first = thread;
    for (;; first += THREADS * STEPS) {
      hold(first);
#pragma unroll
      for (int i = 0; i < STEPS * 16; ++i)
        largest = __vmaxu2(largest, word(held[i / 16][i / 4 % 4], i % 4) & MAGNITUDES);
      if (first + THREADS * STEPS >= steps) break;
    }
    largest = largest_of(max(largest >> 16, largest & 0xffff));

    // The largest magnitude goes to between 2^7 and 2^8. These are FP32's exponent fields.
    constexpr u32 TARGET_EXPONENT = 7, SMALLEST_FIELD = FP32_BIAS - 100, NOT_FINITE_FIELD = 255, A_NAN = ~0u;
    const u32 field = max(__float_as_uint(widen<Element>(largest, 0)) >> FP32_MANTISSA_BITS, SMALLEST_FIELD);
    const float multiplier = __uint_as_float(2 * FP32_BIAS + TARGET_EXPONENT - field << FP32_MANTISSA_BITS);
    if (thread == 0 && k > 0)
      *(uint4*)(out + steps * 32) = {field < NOT_FINITE_FIELD ? field - TARGET_EXPONENT << FP32_MANTISSA_BITS : A_NAN};

    for (;; hold(first)) {
#pragma unroll
      for (int i = 0; i < STEPS * 2; ++i) {
        auto codes = [&](int lane) {
          auto pair = [&](int k8) {
            const u32 values = TABLE_ORDER ? word(held[i / 2][lane], i % 2 * 2 + k8)
                                           : word(held[i / 2][lane / 2 * 2 + k8], lane % 2 * 2 + (i % 2 ^ lane / 2));
            return round_to_e4m3(widen<Element>(values, 0) * multiplier, widen<Element>(values, 1) * multiplier);
          };
          return join_pairs(pair(0), pair(1));
        };
        const int step = first + i / 2 * THREADS;
        if (step < steps) ((uint4*)out)[step * 2 + i % 2] = {codes(0), codes(1), codes(2), codes(3)};
      }
      if ((first -= THREADS * STEPS) < 0) break;
    }
  }
};
