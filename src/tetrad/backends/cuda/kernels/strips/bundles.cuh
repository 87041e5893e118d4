// From a router's ids to bundles, without a sort. An expert's routes, in order, fill one bundle after another.
// A warp does this together: each lane takes the route of its own number.
#pragma once
#include "strips/strip.cuh"

constexpr u32 MAX_BUNDLED_ROUTES = 32;

using RouteSet = u32;  // a bit for each

DEV RouteSet routes_before(u32 route) { return (1u << route) - 1; }

// Negative for a route that is skipped, or that the call does not have.
DEV int expert_of_lane(const StripArgs& args) {
  const u32 route = threadIdx.x % 32;
  return route < args.routes.value ? args.routing.expert(route) : -1;
}

// A route's place in its bundle. `same` is all the routes of its expert.
DEV u32 column_of(const StripArgs& args, u32 route, RouteSet same) {
  return __popc(same & routes_before(route)) & args.width - 1;
}

// Writes down the bundle that starts with the first of these routes.
DEV void list_bundle(const StripArgs& args, RouteSet routes, Bundle& bundle) {
  const u32 route = threadIdx.x % 32, column = __popc(routes & routes_before(route));
  if (routes >> route & 1 && column < args.width) bundle.routes[column] = route;
  if (route == 0) bundle.count = min((u32)__popc(routes), args.width);
  __syncwarp();
}

// Writes down all of a call's bundles, and returns their number.
DEV u32 list_all_bundles(const StripArgs& args, Bundle* list) {
  const int expert = expert_of_lane(args);
  const RouteSet same = __match_any_sync(ALL_LANES, expert);
  const u32 route = threadIdx.x % 32, column = column_of(args, route, same);
  const RouteSet starts = __ballot_sync(ALL_LANES, expert >= 0 && column == 0);
  if (expert >= 0) {
    const u32 start = 31 - __clz(starts & same & routes_before(route) * 2 + 1);  // the latest, up to this route
    Bundle& bundle = list[__popc(starts & routes_before(start))];
    bundle.routes[column] = route;
    if (route == start) bundle.expert = expert, bundle.count = min((u32)__popc(same >> route), args.width);
  }
  return __popc(starts);
}
