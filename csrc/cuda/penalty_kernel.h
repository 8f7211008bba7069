// The Laplacian penalty and its gradients in one cooperative launch. With the names of
// penalty_args.h, w_ij = |h_i - h_j|^2 and sums over all ordered pairs,
//
//   D = sum d_ij,   V = sum A_ij w_ij,   M = sum A_ij w_ij d_ij^2
//
//   value      = V / (2 b^2)
//   dbandwidth = M / (2 b^2 sigma^2 bandwidth)
//   dh_i       = 2 / b^2           * sum_j A_ij (h_i - h_j)
//   dz_i       = 1 / (b^2 sigma^2) * sum_j (M / (D d_ij) - A_ij w_ij) (z_i - z_j)
//
// The term in M / D is the derivative through sigma. It is absent for a fixed sigma, and where d_ij
// = 0.
//
// A masked row is treated like one past the end of a ragged tile: it is never read, and its pairs
// have d = w = A = 0.
//
// There are five phases. Each needs a reduction over the previous one, so grid barriers separate
// them:
//
//   1. extents     the spread of z and of h, which are then scaled by a power of two that keeps
//                  their squares in range; also finds non-finite inputs, and counts the rows
//   2. distances   D, over half the tiles, by symmetry; skipped for a fixed sigma
//   3. values      V and M, over half the tiles
//   4. gradients   the scalar outputs, and the sums over j, over all tiles
//   5. outputs     dz and dh from the items' partial sums
//
// The first phase to need d^2 stores it in a cache, from which later phases load it, also for the
// transposed tile. The cache is bounded, and tiles past the bound are recomputed, with bitwise
// identical results.
//
// A phase is a list of work items (plan.h), assigned round-robin to the blocks. An item iterates
// over a row of tiles (tile.h) and writes a partial result to its own slot in scratch memory. A
// block that needs a total adds those slots in order, so there are no atomics, and no result
// depends on which block ran which item.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/scaling.h"
#include "cuda/tile.h"
#include "penalty_args.h"

namespace lite::cuda {

constexpr double kLog2E = 1.4426950408889634;

template <class T, int kTile>
struct SharedMemory {
  TileMemory<T, kTile> tile;
  Reducer reducer;
};

// Every thread of the grid constructs one and calls `run`.
template <class T, int kTile>
class PenaltyKernel {
 public:
  LITE_DEVICE PenaltyKernel(const PenaltyArgs<T>& args, const Plan<T>& plan,
                            SharedMemory<T, kTile>& shared)
      : args_(args), plan_(plan), scratch_(plan.scratch), shared_(shared) {}

  LITE_DEVICE void run() {
    find_extents();
    sync_grid();  // The extents have been written.
    if (args_.relative) {
      sum_distances();
      sync_grid();  // The partial sums of D and the cache have been written.
    }
    sum_values();
    sync_grid();  // The partial sums of V and M have been written, and by now the cache too.
    write_scalars();
    if (!args_.dbandwidth) return;
    sum_gradients();
    sync_grid();  // The gradient sums and their scales have been written.
    write_gradients();
  }

 private:
  using Fragment = PairFragment<T, kTile>;
  using Z = Matrix<T, kZChunk>;
  using H = Matrix<T, kHChunk>;

  struct Member {
    Index index;
    unsigned row_count;  // unmasked: the formulas' b
    Z z;
    H h;
  };

  // A tile's coordinates in a member's matrix of pairs.
  struct Position {
    int row_tile, column_tile, offset;
  };

  // In the units of the scaled z.
  struct Gaussian {
    double bandwidth;  // NaN if invalid
    double distances;  // D, or 0 for a fixed sigma
    double precision;  // 1 / sigma^2
    T rate;

    LITE_DEVICE T compute_adjacency(T squared_distance) const {
      return std::exp2(-rate * squared_distance);
    }
  };

  LITE_DEVICE void find_extents() {
    for_each_member(plan_.half.item_count, [&](Index member, int& item) {
      const Index reference = find_last_unmasked_row(member);
      for (; item < plan_.half.item_count; item += block_count()) {
        Spread<T> z, h;
        unsigned row_count = 0;
        for (Index i = Index{item} * kWarps + warp_index(); i < args_.b;
             i += Index{plan_.half.item_count} * kWarps) {
          const Index row = member * args_.b + i;
          if (!is_unmasked(row)) continue;
          z.add_row(args_.z + row * args_.r, args_.z + reference * args_.r, args_.r);
          h.add_row(args_.h + row * args_.m, args_.h + reference * args_.m, args_.m);
          row_count += lane_index() == 0;
        }
        store_partial(scratch_.extents, member, item, Extents{z.extent(), h.extent(), row_count});
      }
    });
  }

  LITE_DEVICE void sum_distances() {
    for_each_member(plan_.half.item_count, [&](Index index, int& item) {
      const Member member = load_member(index);
      for (; item < plan_.half.item_count; item += block_count()) {
        double distances = 0;
        for_each_tile(plan_.half, index, item, [&](const Tile<T, kTile>& tile, Position at) {
          const Fragment d2 = get_z_distances(member, tile, at, /*is_cache_filled=*/false);
          T sum = 0;
          Fragment::for_each(
              [&](int i, int j) { sum += d2.at[i][j] * compute_inverse_distance(d2.at[i][j]); });
          distances += get_multiplicity(at.offset) * sum;
        });
        store_partial(scratch_.distances, index, item, distances);
      }
    });
  }

  LITE_DEVICE void sum_values() {
    for_each_member(plan_.half.item_count, [&](Index index, int& item) {
      const Member member = load_member(index);
      const Gaussian gaussian = compute_gaussian(member);
      for (; item < plan_.half.item_count; item += block_count()) {
        Sums sums{};
        for_each_tile(plan_.half, index, item, [&](const Tile<T, kTile>& tile, Position at) {
          const Fragment d2 = get_z_distances(member, tile, at, /*is_cache_filled=*/args_.relative);
          const Fragment w = tile.compute_squared_distances(member.h);
          T value = 0, moment = 0;
          Fragment::for_each([&](int i, int j) {
            const T term = gaussian.compute_adjacency(d2.at[i][j]) * w.at[i][j];
            value += term;
            moment += term * d2.at[i][j];
          });
          sums.values += get_multiplicity(at.offset) * value;
          sums.moments += get_multiplicity(at.offset) * moment;
        });
        store_partial(scratch_.sums, index, item, sums);
      }
    });
  }

  // Also writes the gradient scales for the last phase.
  LITE_DEVICE void write_scalars() {
    // The last blocks go first, since they are the likeliest to have no gradient item.
    for (Index index = block_count() - 1 - block_index(); index < args_.member_count;
         index += block_count()) {
      const Member member = load_member(index);
      const Gaussian gaussian = compute_gaussian(member);
      const Sums sums = reduce_partials(scratch_.sums, index);
      if (thread_index() != 0) continue;
      // Every output has this factor, which carries the NaN of an invalid member to all of them.
      const bool is_valid = member.z.scale > 0 && gaussian.bandwidth > 0;
      const double h_factor = is_valid ? 1.0 / member.h.scale : kNaN;
      const double b = clamp_min(member.row_count, 1u);
      const double mean = h_factor / (b * b);
      args_.value[index] = static_cast<T>(sums.values / 2 * mean * h_factor);
      if (!args_.dbandwidth) continue;
      args_.dbandwidth[index] = static_cast<T>(sums.moments / 2 * gaussian.precision * mean *
                                               h_factor / gaussian.bandwidth);
      // Finite, so that a gradient sum of zero stays zero for the smallest sigma.
      const double z_factor =
          clamp_max(gaussian.precision * mean * member.z.scale * h_factor, kMaxValue<double>);
      scratch_.scales[index] = {z_factor, 2 * mean};
    }
  }

  LITE_DEVICE void sum_gradients() {
    const int item_count = plan_.full.item_count * plan_.slice_count;
    for_each_member(item_count, [&](Index index, int& item) {
      const Member member = load_member(index);
      const Gaussian gaussian = compute_gaussian(member);
      const double moments = reduce_partials(scratch_.sums, index).moments;
      const T sigma_term =
          gaussian.distances > 0 ? static_cast<T>(moments / gaussian.distances) : 0;
      for (; item < item_count; item += block_count()) {
        const int slice = item / plan_.full.item_count, sweep_item = item % plan_.full.item_count;
        T* const out = get_gradient_sums(index, sweep_item / plan_.tile_count);
        for_each_tile(plan_.full, index, sweep_item, [&](const Tile<T, kTile>& tile, Position at) {
          const Fragment d2 = get_z_distances(member, tile, at, /*is_cache_filled=*/true);
          const Fragment w = tile.compute_squared_distances(member.h);
          Fragment a, c;
          Fragment::for_each([&](int i, int j) {
            a.at[i][j] = tile.contains(i, j) ? gaussian.compute_adjacency(d2.at[i][j]) : 0;
            c.at[i][j] =
                sigma_term * compute_inverse_distance(d2.at[i][j]) - a.at[i][j] * w.at[i][j];
          });
          const bool accumulate =
              at.offset >= plan_.full.split_count;  // after the item's first tile
          // The chunks of z are assigned from the first slice on, so the last also takes h.
          if (slice == plan_.slice_count - 1) {
            tile.sum_gradient(member.h, {0, 1}, a, out + args_.r * args_.b, args_.b, accumulate);
          }
          tile.sum_gradient(member.z, {slice, plan_.slice_count}, c, out, args_.b, accumulate);
        });
      }
    });
  }

  LITE_DEVICE void write_gradients() {
    const Index b = args_.b, r = args_.r, m = args_.m;
    const int item_count = plan_.full.item_count * plan_.slice_count;
    for_each_member(item_count, [&](Index member, int& item) {
      const GradientScales scales = scratch_.scales[member];
      for (; item < item_count; item += block_count()) {
        for (Index n = Index{item} * kThreads + thread_index(); n < (r + m) * b;
             n += Index{item_count} * kThreads) {
          T sum = 0;
          for (int split = 0; split < plan_.full.split_count; ++split)
            sum += get_gradient_sums(member, split)[n];
          const Index k = n / b, row = member * b + n % b;
          T& gradient = k < r ? args_.dz[row * r + k] : args_.dh[row * m + k - r];
          gradient = is_unmasked(row) ? static_cast<T>(sum * (k < r ? scales.z : scales.h)) : 0;
        }
      }
    });
  }

  // The items of all members are assigned round-robin to the blocks. For each member with an item
  // in this block, `visit` gets the first such item, and must advance it by block_count() until it
  // reaches `item_count`.
  template <class Visit>
  LITE_DEVICE void for_each_member(int item_count, Visit visit) const {
    for (Index next = block_index(); next < args_.member_count * item_count;) {
      const Index member = next / item_count;
      int item = static_cast<int>(next % item_count);
      visit(member, item);
      next = member * item_count + item;
    }
  }

  template <class Visit>
  LITE_DEVICE void for_each_tile(const Sweep& sweep, Index member, int item, Visit visit) const {
    const int row_tile = item % plan_.tile_count;
    for (int offset = item / plan_.tile_count; offset < sweep.offset_count;
         offset += sweep.split_count) {
      const int column_tile =
          row_tile + offset - (row_tile + offset < plan_.tile_count ? 0 : plan_.tile_count);
      const Tile<T, kTile> tile(shared_.tile, make_span(member, row_tile),
                                make_span(member, column_tile));
      visit(tile, Position{row_tile, column_tile, offset});
    }
  }

  // Squared distances, cached or computed. Only the half sweep may call this before the cache is
  // filled.
  LITE_DEVICE Fragment get_z_distances(const Member& member, const Tile<T, kTile>& tile,
                                       Position at, bool is_cache_filled) const {
    const bool is_transposed = at.offset >= plan_.half.offset_count;
    const int offset = is_transposed ? plan_.tile_count - at.offset : at.offset;
    const auto slot = [&] {
      const int row_tile = is_transposed ? at.column_tile : at.row_tile;
      const Index slot_index =
          (member.index * plan_.cached_offsets + offset) * plan_.tile_count + row_tile;
      return scratch_.cache + slot_index * (kTile * kTile);
    };
    const bool is_cached = offset < plan_.cached_offsets;
    if (is_cached && is_cache_filled) return tile.load_cached(slot(), is_transposed);
    const Fragment d2 = tile.compute_squared_distances(member.z);
    if (is_cached) tile.store(d2, slot());
    return d2;
  }

  LITE_DEVICE Span make_span(Index member, int tile) const {
    const int first = tile * kTile;
    const int count = static_cast<int>(clamp_max<Index>(args_.b - first, kTile));
    if (!args_.mask) return {first, count, ~std::uint64_t{0} >> (64 - count)};
    std::uint64_t valid_bits = 0;
    LITE_UNROLL
    for (int n = 0; n < kTile; n += kLanes) {
      const int i = n + lane_index();
      valid_bits |= std::uint64_t{ballot(i < count && is_unmasked(member * args_.b + first + i))}
                    << n;
    }
    return {first, count, valid_bits};
  }

  // `row` indexes the concatenated rows of all members.
  LITE_DEVICE bool is_unmasked(Index row) const { return !args_.mask || args_.mask[row]; }

  // Meaningless if all the member's rows are masked.
  LITE_DEVICE Index find_last_unmasked_row(Index member) {
    const Index end = (member + 1) * args_.b;
    if (!args_.mask) return end - 1;
    LastRow last{};
    LITE_NO_UNROLL
    for (Index row = member * args_.b + thread_index(); row < end; row += kThreads) {
      if (is_unmasked(row)) last.index = row;
    }
    return shared_.reducer.reduce_threads(last).index;
  }

  // In the half sweep a tile also counts for its transpose, unless the sweep visits that too.
  LITE_DEVICE T get_multiplicity(int offset) const {
    return offset == 0 || 2 * offset == plan_.tile_count ? 1 : 2;
  }

  static LITE_DEVICE T compute_inverse_distance(T d2) {
    return d2 >= kMinNormal<T> ? inverse_sqrt(d2) : 0;
  }

  LITE_DEVICE Member load_member(Index index) {
    const Extents extents = reduce_partials(scratch_.extents, index);
    const Index row = index * args_.b;
    return {index,
            extents.row_count,
            {args_.z + row * args_.r, args_.r, compute_scale<T>(extents.z, kZExponent)},
            {args_.h + row * args_.m, args_.m, compute_scale<T>(extents.h, 0)}};
  }

  LITE_DEVICE Gaussian compute_gaussian(const Member& member) {
    double bandwidth = args_.bandwidths ? args_.bandwidths[member.index] : args_.bandwidth;
    if (!(bandwidth > 0 && bandwidth <= kMaxValue<double>)) bandwidth = kNaN;
    const double distances = args_.relative ? reduce_partials(scratch_.distances, member.index) : 0;
    // When all rows coincide D is 0, and any sigma gives A = 1.
    const double pairs = static_cast<double>(member.row_count) * (member.row_count - 1);
    const double sigma = bandwidth * (distances > 0 ? distances / pairs : member.z.scale);
    // Both finite, so that a distance of zero gives A = 1 for the smallest sigma.
    const double precision = clamp_max(1 / (sigma * sigma), kMaxValue<double>);
    const double rate = clamp_max<double>(precision * (kLog2E / 2), kMaxValue<T>);
    return {bandwidth, distances, precision, static_cast<T>(rate)};
  }

  // Reduces x over the block, and stores it as one item's partial result for a member.
  template <class X>
  LITE_DEVICE void store_partial(X* partials, Index member, int item, X x) {
    x = shared_.reducer.reduce_threads(x);
    if (thread_index() == 0) partials[member * plan_.half.item_count + item] = x;
  }

  template <class X>
  LITE_DEVICE X reduce_partials(const X* partials, Index member) {
    return shared_.reducer.reduce_array(partials + member * plan_.half.item_count,
                                        plan_.half.item_count);
  }

  LITE_DEVICE T* get_gradient_sums(Index member, int split) const {
    return scratch_.gradient_sums +
           (member * plan_.full.split_count + split) * (args_.r + args_.m) * args_.b;
  }

  const PenaltyArgs<T>& args_;
  const Plan<T>& plan_;
  const Scratch<T>& scratch_;
  SharedMemory<T, kTile>& shared_;
};

}  // namespace lite::cuda
