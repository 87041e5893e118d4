// The read floor: stream bytes from memory and do nothing with them. One thread per SM keeps 128 KiB in flight.
#include "ptx/barriers.cuh"
#include "ptx/copies.cuh"
#include "ptx/threads.cuh"

constexpr int DEPTH = 8, BYTES = 16384;

struct ReadArgs {
  const char* data;
  u64 bytes;
};

extern "C" __global__ void __launch_bounds__(1) tetrad_read_bytes(const ReadArgs args) {
  u64* landed = (u64*)(dynamic_shared() + DEPTH * BYTES);
  for (int i = 0; i < DEPTH; ++i) barrier_init(landed[i], 1);
  fence_async_proxy();
  wait_for_previous_kernel();
  const int mine = (args.bytes / BYTES + gridDim.x - 1 - blockIdx.x) / gridDim.x;
  for (int i = 0; i < mine + DEPTH; ++i) {
    u64& barrier = landed[i % DEPTH];
    if (i >= DEPTH && i - DEPTH < mine) barrier_wait(barrier, (i / DEPTH - 1) % 2);
    if (i >= mine) continue;
    barrier_arrive_expecting(barrier, BYTES);
    const char* from = args.data + ((u64)i * gridDim.x + blockIdx.x) * BYTES;
    copy_bulk(shared_address(dynamic_shared()) + i % DEPTH * BYTES, from, BYTES, barrier, policy_evict_first());
  }
}
