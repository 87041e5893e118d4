// Barriers and fences within a thread block. An mbarrier is 64 bits of shared memory.
#pragma once
#include "ptx/shared.cuh"

DEV void barrier_init(u64& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

DEV void barrier_arrive(u64& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Also makes the phase wait for this many bytes of bulk copies. Only with BULK.
DEV void barrier_arrive_expecting(u64& barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

// Arrives once this thread's earlier copy_16 calls have landed.
DEV void barrier_arrive_after_copies(u64& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Returns once the barrier has completed the phase of this parity. A test does not suspend the warp as a try does,
// so without the sleep a waiting loader would take the consumers' issue slots.
DEV void barrier_wait(u64& barrier, u32 parity) {
  if constexpr (BULK)
    asm volatile("{.reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra L;}"
                 ::"r"(shared_address(&barrier)), "r"(parity) : "memory");
  else
    asm volatile("{.reg .pred p; L: mbarrier.test_wait.parity.shared::cta.b64 p, [%0], %1; @!p nanosleep.u32 32; "
                 "@!p bra L;}" ::"r"(shared_address(&barrier)), "r"(parity) : "memory");
}

// Among the first THREADS threads of the block.
template <int THREADS> DEV void sync_threads_named() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// Orders ordinary shared-memory writes before later accesses by the copy engine or the tensor cores.
DEV void fence_async_proxy() {
  if constexpr (BULK) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
