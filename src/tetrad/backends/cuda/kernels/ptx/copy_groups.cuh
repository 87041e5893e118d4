// Copies to shared memory for which their own thread waits, in groups.
#pragma once
#include "common/types.cuh"

// Through L1, for what other warps of this SM copy too. With `zeros` it writes zeros and never touches `from`.
template <int BYTES> DEV void copy_cached(u32 to, const void* from, bool zeros = false) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, p;}"
               ::"r"(to), "l"(from), "r"((u32)zeros), "n"(BYTES) : "memory");
}

DEV void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until at most this many of the thread's latest groups are under way.
template <int RUNNING> DEV void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(RUNNING) : "memory");
}
