// A router's ids. They and the map are untrusted.
#pragma once
#include "common/types.cuh"

struct TopKIds {
  const void* ids;
  const int* expert_map;  // null: ids are local
  int ids_are_int64;
  int global_experts;  // valid ids are below this
  int experts;         // local ones
  int top_k;

  // The local expert of a route, or -1.
  DEV int expert(int route) const {
    return local(ids_are_int64 ? ((const long long*)ids)[route] : ((const int*)ids)[route]);
  }

  DEV int local(long long id) const {
    const int mapped = (u64)id >= (u64)global_experts ? -1 : expert_map ? expert_map[id] : (int)id;
    return (u32)mapped < experts ? mapped : -1;
  }
};
