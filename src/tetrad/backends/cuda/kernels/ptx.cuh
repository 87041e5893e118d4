// All inline assembly: one small function per instruction. The wgmma operand lists are generated (programs.py).
// Without BULK, a chip has only Ampere's instructions. designs.py defines that and WGMMA.
#pragma once

#define DEV __device__ __forceinline__

#define CUDA_RELEASE (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__)

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

// Shared memory

DEV char* dynamic_shared() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

DEV u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Fills the front of the result.
template <int BYTES> DEV uint4 load_shared(u32 at) {
  uint4 v;
  if constexpr (BYTES == 1) asm volatile("ld.shared.u8 %0, [%1];" : "=r"(v.x) : "r"(at) : "memory");
  if constexpr (BYTES == 2) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(v.x) : "r"(at) : "memory");
  if constexpr (BYTES == 4) asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v.x) : "r"(at) : "memory");
  if constexpr (BYTES == 8) asm volatile("ld.shared.v2.u32 {%0,%1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(at) : "memory");
  if constexpr (BYTES == 16)
    asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(at) : "memory");
  return v;
}

// Four 8 x 8 matrices. Lane 8 * i + r gives the address of row r of matrix i.
DEV uint4 load_matrices(u32 at) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(at) : "memory");
  return v;
}

// Barriers

DEV void barrier_init(u64& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

DEV void barrier_arrive(u64& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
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

template <int THREADS> DEV void sync_threads_named() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// Orders ordinary shared-memory writes before later accesses by the copy engine or the tensor cores.
DEV void fence_async_proxy() {
  if constexpr (BULK) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Global memory

// base + row * stride. ptxas makes one instruction of this, but three or four of a mad.wide.
template <class Byte> DEV Byte* row_address(Byte* base, u32 row, u32 stride) {
  Byte* address;
  asm("{.reg .u32 l, h; mov.b64 {l, h}, %3; mad.lo.cc.u32 l, %1, %2, l; madc.hi.u32 h, %1, %2, h; mov.b64 %0, {l, h};}"
      : "=l"(address) : "r"(row), "r"(stride), "l"(base));
  return address;
}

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

// These two are for BULK chips. Only Hopper's kernel has clusters, and sm_120 would emulate their address space.

DEV void barrier_arrive_expecting(u64& barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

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

DEV void store_if(bool wanted, void* at, u16 value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u16 [%1], %2;}"
               ::"r"((u32)wanted), "l"(at), "h"(value));
}

DEV void store_if(bool wanted, void* at, u32 value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2;}"
               ::"r"((u32)wanted), "l"(at), "r"(value));
}

DEV void store_if(bool wanted, void* at, uint2 value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3};}"
               ::"r"((u32)wanted), "l"(at), "r"(value.x), "r"(value.y));
}

DEV int load_acquire(const int* at) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}

DEV void add_release(int* at, int value) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}

// Programmatic dependent launch

DEV void wait_for_previous_kernel() {
  if constexpr (BULK) asm volatile("griddepcontrol.wait;" ::: "memory");
}

DEV void start_next_kernel() {
  if constexpr (BULK) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// Warps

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

#ifdef ELEMENT  // the activations' type, from programs.py
DEV void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 "
               "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif

// The rest of the WGMMA design

template <int COUNT> DEV void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEV void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

DEV void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int RUNNING> DEV void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
}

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

// Emits nothing, but keeps the compiler from moving work on a register across the assembly around it.
DEV void pin(u32& value) { asm volatile("" : "+r"(value)); }
DEV void pin(u64& value) { asm volatile("" : "+l"(value)); }
DEV void pin(float& value) { asm volatile("" : "+f"(value)); }
DEV void pin(const char*& value) { asm volatile("" : "+l"(value)); }

// Arithmetic. A pair is two BF16 values, or with HALF two FP16 values.

// bits & mask | set, which the compiler would make two instructions.
DEV u32 mask_and_set(u32 bits, u32 mask, u32 set) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(d) : "r"(bits), "r"(mask), "r"(set));
  return d;
}

DEV u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 d;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

template <bool HALF> DEV u32 multiply_pair(u32 a, u32 b) {
  u32 d;
  if constexpr (HALF) asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  else if constexpr (BULK) asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  else d = fma_pair(a, b, 0x80008000);  // plus -0
  return d;
}

template <bool HALF> DEV u32 subtract_pair(u32 a, u32 b) {
  u32 d;
  if constexpr (HALF) asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  else if constexpr (BULK) asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  else d = fma_pair(b, 0xbf80bf80, a);  // times -1
  return d;
}

DEV u32 low_twice(u32 a) {
  u32 d;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(d) : "r"(a));
  return d;
}

DEV u32 high_twice(u32 a) {
  u32 d;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(d) : "r"(a));
  return d;
}

// bits >> 16, as a dot product: shifts share a pipe with masks and permutes.
DEV u32 high_half(u32 bits) {
  u32 d;
  asm("dp2a.lo.u32.u32 %0, %1, 0x100, 0;" : "=r"(d) : "r"(bits));
  return d;
}

template <bool HALF> DEV u32 round_pair(float low, float high) {
  u32 d;
  if constexpr (HALF) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  return d;
}

template <bool HALF> DEV float widen(u32 pair, int which) {
  float d = __uint_as_float(which ? pair & 0xffff0000 : pair << 16);
  if constexpr (HALF) asm("cvt.f32.f16 %0, %1;" : "=f"(d) : "h"(u16(pair >> which * 16)));
  return d;
}

// Each of the four low nibbles of `picks` picks a byte, or from 8 on that byte's sign, as 0 or 0xff.
DEV u32 pick_bytes(u32 low, u32 high, u32 picks) {
  u32 d;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(low), "r"(high), "r"(picks));
  return d;
}

// Pairs of E4M3 values, from two floats, from an FP16 pair, and back to that.
DEV u16 round_to_e4m3(float low, float high) {
  u16 d;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(d) : "f"(high), "f"(low));
  return d;
}

DEV u16 round_to_e4m3(u32 pair) {
  u16 d;
  asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(d) : "r"(pair));
  return d;
}

DEV u32 widen_e4m3(u16 pair) {
  u32 d;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(d) : "h"(pair));
  return d;
}

// ptxas makes this a part of the conversions.
DEV u32 join_pairs(u16 low, u16 high) {
  u32 d;
  asm("mov.b32 %0, {%1, %2};" : "=r"(d) : "h"(low), "h"(high));
  return d;
}

// Unlike fminf and fmaxf, these two pass a NaN on.
DEV float at_most(float a, float b) {
  float d;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}

DEV float at_least(float a, float b) {
  float d;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}

DEV float fast_exp2(float a) {
  float d;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(d) : "f"(a));
  return d;
}

DEV float fast_reciprocal(float a) {
  float d;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(d) : "f"(a));
  return d;
}

DEV float fast_tanh(float a) {
  float d;
  asm("tanh.approx.f32 %0, %1;" : "=f"(d) : "f"(a));
  return d;
}
