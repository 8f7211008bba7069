// Warp indices, and block-wide reductions in a fixed order.
#pragma once

#include "cuda/device.h"
#include "cuda/plan.h"

namespace lite::cuda {

constexpr int kLanes = 32;
constexpr int kWarps = kThreads / kLanes;

LITE_DEVICE int lane_index() { return thread_index() % kLanes; }
LITE_DEVICE int warp_index() { return thread_index() / kLanes; }

// Both propagate a NaN in `a`, unlike fmin and fmax.
template <class T>
LITE_DEVICE T clamp_max(T a, T limit) {
  return a > limit ? limit : a;
}
template <class T>
LITE_DEVICE T clamp_min(T a, T limit) {
  return a < limit ? limit : a;
}

struct LastRow {
  Index index;
};

// The reduction operator for the partial results of two threads or two work items.
LITE_DEVICE double combine(double a, double b) { return a + b; }
LITE_DEVICE Sums combine(Sums a, Sums b) { return {a.values + b.values, a.moments + b.moments}; }
LITE_DEVICE Extents combine(Extents a, Extents b) {
  return {clamp_min(a.z, b.z), clamp_min(a.h, b.h), a.row_count + b.row_count};
}
LITE_DEVICE LastRow combine(LastRow a, LastRow b) { return {clamp_min(a.index, b.index)}; }

// Must be in shared memory. The whole block calls each method, and every thread gets a bitwise
// identical result. X is a type that `combine` takes, and X{} must be its identity element.
class Reducer {
 public:
  template <class X>
  LITE_DEVICE X reduce_threads(X x) {
    static_assert(sizeof(X) * kWarps <= sizeof(memory_));
    X* const warps = reinterpret_cast<X*>(memory_);
    LITE_UNROLL
    for (int mask = kLanes / 2; mask > 0; mask /= 2) x = combine(x, shuffle_xor(x, mask));
    sync_block();  // The previous reduction has been read.
    if (lane_index() == 0) warps[warp_index()] = x;
    sync_block();  // Every warp's partial result has been written.
    x = warps[0];
    LITE_UNROLL
    for (int warp = 1; warp < kWarps; ++warp) x = combine(x, warps[warp]);
    return x;
  }

  template <class X>
  LITE_DEVICE X reduce_array(const X* array, int count) {
    X x{};
    LITE_NO_UNROLL
    for (int i = thread_index(); i < count; i += kThreads) x = combine(x, array[i]);
    return reduce_threads(x);
  }

 private:
  alignas(16) unsigned char memory_[kWarps * 16];
};

}  // namespace lite::cuda
