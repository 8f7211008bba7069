// csrc/cuda/device.h for the host. It comes first on the include path, and grid.cpp defines it.
#pragma once

#include <array>
#include <cmath>
#include <cstring>

#define LITE_DEVICE inline
#define LITE_UNROLL
#define LITE_NO_UNROLL

namespace lite::cuda {

struct ThreadContext {
  int thread, block, block_count;
};
extern ThreadContext context;

inline int thread_index() { return context.thread; }
inline int block_index() { return context.block; }
inline int block_count() { return context.block_count; }

// A barrier is identified by its source location.
void sync_block(const char* file = __builtin_FILE(), int line = __builtin_LINE());
void sync_grid(const char* file = __builtin_FILE(), int line = __builtin_LINE());

// Waits for the whole warp, and returns every lane's value.
using LaneValue = std::array<char, 16>;
const std::array<LaneValue, 32>& exchange(const LaneValue& value);

template <class X>
X shuffle_xor(X x, int mask) {
  static_assert(sizeof(X) <= sizeof(LaneValue));
  LaneValue value{};
  std::memcpy(value.data(), &x, sizeof(X));
  const auto& values = exchange(value);
  std::memcpy(&x, values[(thread_index() % values.size()) ^ mask].data(), sizeof(X));
  return x;
}

inline unsigned ballot(bool predicate) {
  unsigned bits = 0, lane = 0;
  for (const LaneValue& value : exchange({predicate})) bits |= unsigned{value[0] != 0} << lane++;
  return bits;
}

template <class T>
T inverse_sqrt(T x) {
  return 1 / std::sqrt(x);
}

}  // namespace lite::cuda
