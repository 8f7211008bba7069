// The partition of a problem into work items, and the scratch memory that they write to.
//
// The partition fixes the order of every sum. It depends on the shape and `target_items`, not on
// the GPU, the grid or the size of the cache.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace lite::cuda {

using Index = std::int64_t;
using Shape = std::array<Index, 4>;  // members, b, r, m

constexpr int kThreads = 256;  // per block: the 16 x 16 layout of tile.h
// Wide tiles do twice the arithmetic per shared load; narrow ones give four times the items. Wide
// tiles of doubles would not fit in the 48 KB of static shared memory.
constexpr int kNarrowTile = 32;
constexpr int kWideTile = 64;
template <class T>
constexpr bool kHasWideTile = std::is_same_v<T, float>;

// Features in shared memory at a time. h seldom has more than a few, and padding is wasted work.
constexpr int kZChunk = 32;
constexpr int kHChunk = 8;

struct Tuning {
  Index target_items;  // per phase, over all members
  Index cache_bytes;   // upper bound for the cached squared distances
};
// Waves of blocks in `target_items`, so that a partial last wave costs little.
constexpr int kWaves = 8;

// One pass over a member's pairs. Row tile i is paired with the column tiles (i + offset) mod
// tile_count, for each offset below `offset_count`, assigned round-robin to `split_count` items.
struct Sweep {
  int offset_count, split_count;
  int item_count;  // per member: tile_count * split_count
};

// The first phase's result for a member. An extent is the exponent of a spread, relative to the
// smallest normal number's, or kNotFinite.
struct Extents {
  int z, h;
  unsigned row_count;  // unmasked
};
constexpr int kNotFinite = std::numeric_limits<int>::max();

struct Sums {
  double values, moments;  // V and M in penalty_kernel.h
};

// The factors that convert a gradient sum over scaled inputs into a gradient.
struct GradientScales {
  double z, h;
};

// Each array is written before it is read, so none needs clearing.
template <class T>
struct Scratch {
  Extents* extents;        // (members, half.item_count)
  double* distances;       // (members, half.item_count)
  Sums* sums;              // (members, half.item_count)
  GradientScales* scales;  // (members)
  T* cache;                // (members, cached_offsets, tile_count, tile^2) squared distances
  T* gradient_sums;        // (members, full.split_count, r + m, b), with gradients only
};
// Of each array. A warp's loads from an aligned array touch the fewest cache lines.
constexpr Index kAlignment = 128;

template <class T>
struct Plan {
  int tile;            // rows per tile
  int tile_count;      // per member
  Sweep half;          // each unordered pair of tiles
  Sweep full;          // each ordered pair of tiles
  int cached_offsets;  // The half sweep's tiles at lower offsets than this are in the cache.
  int slice_count;     // of the features; a gradient item is one slice of a full-sweep item
  Index item_count;    // in the largest phase, over all members: further blocks would have no work
  Scratch<T> scratch;
  Index scratch_bytes;
};

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// With a null `scratch`, the plan only reports `scratch_bytes`.
template <class T>
Plan<T> make_plan(Shape shape, bool relative, bool gradients, Tuning tuning, char* scratch) {
  const Index member_count = shape[0], b = shape[1], r = shape[2], m = shape[3];
  const Index items_per_wave = tuning.target_items / kWaves;
  const Index wide_tiles = ceil_div(b, kWideTile);
  const bool is_wide = kHasWideTile<T> && b > kNarrowTile &&
                       member_count * wide_tiles * wide_tiles >= items_per_wave;

  Plan<T> plan{};
  plan.tile = is_wide ? kWideTile : kNarrowTile;
  plan.tile_count = static_cast<int>(ceil_div(b, plan.tile));
  const auto make_sweep = [&](int offset_count) {
    const Index target_splits =
        std::max<Index>(tuning.target_items / (member_count * plan.tile_count), 1);
    const int split_count =
        static_cast<int>(ceil_div(offset_count, ceil_div(offset_count, target_splits)));  // evenly
    return Sweep{offset_count, split_count, plan.tile_count * split_count};
  };
  plan.half = make_sweep(plan.tile_count / 2 + 1);
  plan.full = make_sweep(plan.tile_count);

  const Index pairs_per_offset = member_count * plan.tile_count * plan.tile * plan.tile;
  if (relative || gradients) {  // otherwise only one phase needs the distances
    const Index max_offsets = tuning.cache_bytes / (pairs_per_offset * Index{sizeof(T)});
    plan.cached_offsets = static_cast<int>(std::min<Index>(max_offsets, plan.half.offset_count));
  }
  // When the tiles are too few to occupy the GPU, h and each chunk of z can go to a block of its
  // own. That is faster only if none of those blocks has to compute the distances again.
  const Index max_slices =
      plan.cached_offsets == plan.half.offset_count ? ceil_div(r, kZChunk) + 1 : 1;
  plan.slice_count = static_cast<int>(
      std::clamp<Index>(items_per_wave / (member_count * plan.full.item_count), 1, max_slices));
  plan.item_count =
      member_count *
      std::max(plan.half.item_count, gradients ? plan.full.item_count * plan.slice_count : 0);

  const auto reserve = [&](auto*& array, Index count) {
    using Pointer = std::remove_reference_t<decltype(array)>;
    if (scratch) array = reinterpret_cast<Pointer>(scratch + plan.scratch_bytes);
    plan.scratch_bytes += ceil_div(count * Index{sizeof(*array)}, kAlignment) * kAlignment;
  };
  Scratch<T>& s = plan.scratch;
  reserve(s.extents, member_count * plan.half.item_count);
  reserve(s.distances, member_count * plan.half.item_count);
  reserve(s.sums, member_count * plan.half.item_count);
  reserve(s.scales, member_count);
  reserve(s.cache, plan.cached_offsets * pairs_per_offset);
  if (gradients) reserve(s.gradient_sums, member_count * plan.full.split_count * (r + m) * b);
  return plan;
}

// Calls `visit` with the plan's tile as a compile-time constant.
template <class T, class Visit>
void dispatch_tile_size(const Plan<T>& plan, Visit visit) {
  if constexpr (kHasWideTile<T>) {
    if (plan.tile == kWideTile) return visit(std::integral_constant<int, kWideTile>{});
  }
  visit(std::integral_constant<int, kNarrowTile>{});
}

}  // namespace lite::cuda
