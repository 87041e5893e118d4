// Asynchronous copies from global to shared memory, and prefetches into L2.
#pragma once
#include "ptx/shared.cuh"

DEV u64 policy_evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DEV u64 policy_evict_normal() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Only with BULK. Only Hopper's kernel has clusters, and sm_120 would emulate their address space.
DEV void copy_bulk(u32 to, const void* from, u32 bytes, u64& barrier, u64 policy) {
#if WGMMA
#define BULK_SPACE "shared::cluster"
#else
#define BULK_SPACE "shared::cta"
#endif
  asm volatile("cp.async.bulk." BULK_SPACE ".global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1], %2, [%3], %4;"
               ::"r"(to), "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy) : "memory");
}

DEV void copy_16_if(bool wanted, u32 to, const void* from, u64 policy) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %3;}"
               ::"r"(to), "l"(from), "r"((u32)wanted), "l"(policy) : "memory");
}

// Copies 16 bytes, or with `zeros` writes zeros and never touches `from`.
DEV void copy_16(u32 to, const void* from, bool zeros) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}"
               ::"r"(to), "l"(from), "r"((u32)zeros) : "memory");
}

DEV void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEV void prefetch_bulk(const void* from, u32 bytes) {
  if constexpr (BULK) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

DEV void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
