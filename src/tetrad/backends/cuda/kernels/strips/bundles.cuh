// From a router's ids to bundles, without a sort. A warp looks at a *batch* of 32 routes at once, one in each lane.
// Within a batch, an expert's routes fill one bundle after another, in order.
#pragma once
#include "strips/strip.cuh"

constexpr u32 MAX_BUNDLED_ROUTES = 64;

using RouteSet = u32;  // a bit for each of a batch

DEV RouteSet routes_before(u32 route) { return (1u << route % 32) - 1; }

// Negative for a route that is skipped, or that the call does not have.
DEV int expert_of_lane(const StripArgs& args, u32 batch_start) {
  const u32 route = batch_start + threadIdx.x % 32;
  return route < args.routes.value ? args.routing.expert(route) : -1;
}

// `same` is all the routes of its expert.
DEV bool starts_bundle(const StripArgs& args, u32 route, RouteSet same) {
  return (__popc(same & routes_before(route)) & args.width - 1) == 0;
}

struct __align__(16) Bundle {
  const char* expert;
  u32 routes;  // a byte for each column

  DEV u32 route(u32 column) const { return pick_bytes(routes, NO_ROUTE, 0x5550 + min(column, MAX_BUNDLE_WIDTH)); }
};

// The one that starts with this route.
DEV Bundle bundle_from(const StripArgs& args, u32 expert, u32 route, RouteSet same) {
  Bundle bundle = {.expert = args.gemm.expert(expert), .routes = ~0u << 8 | route};
  RouteSet later = same & ~routes_before(route);
#pragma unroll 1
  for (u32 column = 1; (later &= later - 1) && column < args.width; ++column)
    bundle.routes ^= (NO_ROUTE ^ (route & ~31u) + __ffs(later) - 1) << 8 * column;
  return bundle;
}

// Writes down all of a call's bundles, and returns their number.
DEV u32 list_bundles(const StripArgs& args, Bundle* list) {
  u32 listed = 0;
#pragma unroll 1
  for (u32 batch_start = 0; batch_start < args.routes.value; batch_start += 32) {
    const u32 route = batch_start + threadIdx.x % 32;
    const int expert = expert_of_lane(args, batch_start);
    const RouteSet same = __match_any_sync(ALL_LANES, expert);
    const bool starts = expert >= 0 && starts_bundle(args, route, same);
    const RouteSet all_starts = __ballot_sync(ALL_LANES, starts);
    if (starts) list[listed + __popc(all_starts & routes_before(route))] = bundle_from(args, expert, route, same);
    listed += __popc(all_starts);
  }
  return listed;
}
