// Lanes, registers, clusters, and the overlap of launches.
#pragma once
#include "ptx/shared.cuh"

// Read anew at each call. Derived from threadIdx, it would occupy a register for the whole kernel.
DEV int lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// True in one lane of the warp, which must call it together.
DEV bool elect_lane() {
  u32 elected;
  if constexpr (BULK) asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  else elected = lane_index() == 0;
  return elected;
}

// Emits nothing, but keeps the compiler from moving work on a register across the assembly around it.
DEV void pin(u32& value) { asm volatile("" : "+r"(value)); }
DEV void pin(u64& value) { asm volatile("" : "+l"(value)); }
DEV void pin(float& value) { asm volatile("" : "+f"(value)); }
DEV void pin(const char*& value) { asm volatile("" : "+l"(value)); }

// Programmatic dependent launch. Without BULK, launches do not overlap, and these do nothing.

DEV void wait_for_previous_kernel() {
  if constexpr (BULK) asm volatile("griddepcontrol.wait;" ::: "memory");
}

DEV void start_next_kernel() {
  if constexpr (BULK) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// The rest is only for WGMMA.

template <int COUNT> DEV void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEV void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Among the cluster's threads that have not exited. Only with a release before it does it order their writes.
DEV void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEV void cluster_wait() { asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory"); }

// Of this block's shared memory. A release of all memory takes 0.3 us longer, but is all there is before CUDA 12.8.
DEV void release_to_cluster() {
#if CUDA_RELEASE >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
}

// The dynamic shared memory of a block of this cluster.
DEV const char* peer_shared(int rank) {
  const char* address;
  asm("mapa.u64 %0, %1, %2;" : "=l"(address) : "l"(dynamic_shared()), "r"(rank));
  return address;
}
