// The two products that a block forms over one tile of pairs (i, j), for x = z or x = h:
//
//   compute_squared_distances:  sum_k (x_ik - x_jk)^2
//   sum_gradient:               P_ik = sum_j c_ij (x_ik - x_jk)
//
// Both subtract before they multiply. That costs twice the arithmetic of a Gram product, and keeps
// full precision for close rows, far clusters and large offsets with no second code path.
//
// Tiling. Features pass through shared memory a chunk at a time. For distances the threads form a
// 16 x 16 square, and each keeps (kTile / 16)^2 pairs, 16 apart, in registers. For P, each
// warp takes an eighth of the chunk's features, and its lanes take the rows.
//
// Banks. Shared rows are an odd number of 16-byte words long, and the eight lanes that a 16-byte
// load serves together read either eight consecutive rows or one address, so none conflict.
//
// Cache. A tile of pairs is stored as (kTile / 16) planes of 16 x 16 packs, each pack one row of a
// thread's fragment. The thread at (y, x) of the transposed tile needs the fragment of the thread
// at (x, y), transposed. So either way a thread loads whole packs, and a warp whole 32-byte
// sectors.
//
// Barriers. Each shared array is written between two barriers: the first waits for the readers of
// its old contents, the second for the writers of the new.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/block.h"

namespace lite::cuda {

constexpr int kPack = 4;   // elements per shared load: 16 bytes of floats, 2 x 16 of doubles
constexpr int kSide = 16;  // of the square of threads
static_assert(kSide * kSide == kThreads);

template <class T, int kSize>
struct alignas(std::min<std::size_t>(kSize * sizeof(T), 16)) Pack {
  T at[kSize];
};

template <int kSize, class T>
LITE_DEVICE Pack<T, kSize> load(const T& first) {
  return reinterpret_cast<const Pack<T, kSize>&>(first);
}

// One member's z or h, read as data * scale.
template <class T, int kChunk>
struct Matrix {
  const T* data;
  Index width;
  T scale;
};

// Consecutive rows of a matrix: kTile of them, except in the last tile.
struct Span {
  int first, count;
  std::uint64_t valid_bits;  // a bit for each row that exists and is not masked
};

// Every `stride`th chunk of a matrix's features, from chunk `first` on.
struct Slice {
  int first, stride;
};

template <class T, int kTile>
struct TileMemory {
  static constexpr int kPadding = 16 / sizeof(T);
  alignas(16) T rows[kTile][kZChunk + kPadding];
  alignas(16) T columns[kTile][kZChunk + kPadding];
  alignas(16) T coefficients[kTile][kTile + kPadding];
};

// The pairs of a tile that one thread holds in registers.
template <class T, int kTile>
struct PairFragment {
  static constexpr int kCount = kTile / kSide;
  T at[kCount][kCount];

  template <class Visit>
  static LITE_DEVICE void for_each(Visit visit) {
    LITE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      LITE_UNROLL
      for (int j = 0; j < kCount; ++j) visit(i, j);
    }
  }
};

// The whole block calls each method.
template <class T, int kTile>
class Tile {
 public:
  using Fragment = PairFragment<T, kTile>;

  LITE_DEVICE Tile(TileMemory<T, kTile>& shared, Span rows, Span columns)
      : shared_(shared), rows_(rows), columns_(columns) {}

  // Whether both rows of the thread's pair (i, j) are valid: in range and unmasked.
  LITE_DEVICE bool contains(int i, int j) const {
    return (rows_.valid_bits >> get_row(0) >> i * kSide & 1) &&
           (columns_.valid_bits >> get_column(0) >> j * kSide & 1);
  }

  // Zero for pairs with a row that is not valid.
  template <int kChunk>
  LITE_DEVICE Fragment compute_squared_distances(const Matrix<T, kChunk>& x) const {
    // Shorter loads of h leave registers for the distances of z, which are held meanwhile.
    constexpr int kStep = kChunk == kZChunk ? kPack : kPack / 2;
    Fragment sums{};
    for (Index chunk = 0; chunk < x.width; chunk += kChunk) {
      const int feature_count = stage_chunk(x, chunk);
      LITE_NO_UNROLL
      for (int k = 0; k < feature_count; k += kStep) {
        Fragment::for_each([&](int i, int j) {
          const auto row = load<kStep>(shared_.rows[get_row(i)][k]);
          const auto column = load<kStep>(shared_.columns[get_column(j)][k]);
          LITE_UNROLL
          for (int n = 0; n < kStep; ++n) {
            const T difference = row.at[n] - column.at[n];
            sums.at[i][j] += difference * difference;
          }
        });
      }
    }
    Fragment::for_each([&](int i, int j) { sums.at[i][j] = contains(i, j) ? sums.at[i][j] : 0; });
    return sums;
  }

  // `slot` must hold kTile * kTile values in global memory.
  LITE_DEVICE void store(const Fragment& fragment, T* slot) const {
    LITE_UNROLL
    for (int i = 0; i < Fragment::kCount; ++i) {
      Row row;
      LITE_UNROLL
      for (int j = 0; j < Fragment::kCount; ++j) row.at[j] = fragment.at[i][j];
      reinterpret_cast<Row*>(slot)[get_slot_index(i, get_row(0), get_column(0))] = row;
    }
  }

  // Loads what `store` wrote to `slot`, for this tile or for its transpose.
  LITE_DEVICE Fragment load_cached(const T* slot, bool is_transposed) const {
    const auto load_rows = [&](int y, int x) {
      Pack<Row, Fragment::kCount> rows;
      LITE_UNROLL
      for (int i = 0; i < Fragment::kCount; ++i) {
        rows.at[i] = reinterpret_cast<const Row*>(slot)[get_slot_index(i, y, x)];
      }
      return rows;
    };
    Fragment fragment;
    if (is_transposed) {
      const auto rows = load_rows(get_column(0), get_row(0));
      Fragment::for_each([&](int i, int j) { fragment.at[i][j] = rows.at[j].at[i]; });
    } else {
      const auto rows = load_rows(get_row(0), get_column(0));
      Fragment::for_each([&](int i, int j) { fragment.at[i][j] = rows.at[i].at[j]; });
    }
    return fragment;
  }

  // Writes or adds P_ik to out[k * b + i], a layout in which a warp's accesses coalesce. For a pair
  // with a row that is not valid, c must be zero.
  template <int kChunk>
  LITE_DEVICE void sum_gradient(const Matrix<T, kChunk>& x, Slice slice, const Fragment& c, T* out,
                                Index b, bool accumulate) const {
    constexpr int kFeatures = kChunk / kWarps;
    sync_block();  // The previous coefficients have been read. `stage_chunk` publishes the new
                   // ones.
    Fragment::for_each(
        [&](int i, int j) { shared_.coefficients[get_row(i)][get_column(j)] = c.at[i][j]; });
    const int k = warp() * kFeatures;
    for (Index chunk = slice.first * kChunk; chunk < x.width; chunk += slice.stride * kChunk) {
      const int feature_count = stage_chunk(x, chunk);
      if (k >= feature_count) continue;
      const auto for_each_output = [&](auto visit) {
        T* feature = out + (chunk + k) * b + rows_.first + lane();
        LITE_UNROLL
        for (int n = 0; n < kFeatures; ++n, feature += b) {
          LITE_UNROLL
          for (int i = 0; i < kRowsPerLane; ++i) {
            const bool is_in_bounds = k + n < feature_count && i * kLanes + lane() < rows_.count;
            if (is_in_bounds) visit(i, n, feature[i * kLanes]);
          }
        }
      };
      // The old totals are fetched early to hide the latency, and added last to keep sums short.
      Pack<T, kFeatures> previous[kRowsPerLane] = {}, sums[kRowsPerLane] = {};
      if (accumulate) for_each_output([&](int i, int n, T& total) { previous[i].at[n] = total; });
      accumulate_features(k, sums);
      for_each_output([&](int i, int n, T& total) { total = previous[i].at[n] + sums[i].at[n]; });
    }
  }

 private:
  using Row = Pack<T, Fragment::kCount>;  // of a fragment
  static constexpr int kRowsPerLane = kTile / kLanes;

  LITE_DEVICE int warp() const { return thread_ / kLanes; }
  LITE_DEVICE int lane() const { return thread_ % kLanes; }

  // A warp covers 8 rows by 4 columns, which also spreads its coefficient stores over all banks.
  LITE_DEVICE int get_row(int i) const { return i * kSide + warp() % 2 * 8 + lane() % 8; }
  LITE_DEVICE int get_column(int j) const { return j * kSide + warp() / 2 * 4 + lane() / 8; }

  static LITE_DEVICE int get_slot_index(int plane, int y, int x) {
    return (plane * kSide + x) * kSide + y;
  }

  // Copies the features from `chunk` on to shared memory, and returns their count. Padding is zero,
  // and so are invalid rows, which are never read.
  template <int kChunk>
  LITE_DEVICE int stage_chunk(const Matrix<T, kChunk>& x, Index chunk) const {
    constexpr int kStep = kThreads / kChunk;  // rows that the block copies at once
    const int feature_count = static_cast<int>(clamp_max<Index>(x.width - chunk, kChunk));
    const int row = thread_ / kChunk, k = thread_ % kChunk;
    const auto fetch = [&](Span span, T* entries) {
      const std::uint64_t valid_bits = k < feature_count ? span.valid_bits >> row : 0;
      const T* entry = x.data + (span.first + row) * x.width + chunk + k;
      LITE_UNROLL
      for (int n = 0; n < kTile / kStep; ++n, entry += kStep * x.width) {
        entries[n] = valid_bits >> n * kStep & 1 ? *entry : 0;
      }
    };
    // Fetched before the barrier, so that the wait hides some of the latency.
    T rows[kTile / kStep], columns[kTile / kStep];
    fetch(rows_, rows);
    fetch(columns_, columns);
    sync_block();  // The previous chunk has been read.
    LITE_UNROLL
    for (int n = 0; n < kTile / kStep; ++n) {
      shared_.rows[n * kStep + row][k] = rows[n] * x.scale;
      shared_.columns[n * kStep + row][k] = columns[n] * x.scale;
    }
    sync_block();  // This chunk has been written.
    return feature_count;
  }

  // Adds P_ik to `sums`, for this lane's rows and the staged features from k on.
  template <int kFeatures>
  LITE_DEVICE void accumulate_features(int k, Pack<T, kFeatures> (&sums)[kRowsPerLane]) const {
    constexpr int kStep = 2 * kPack;  // columns per iteration
    Pack<T, kFeatures> rows[kRowsPerLane];
    LITE_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      rows[i] = load<kFeatures>(shared_.rows[i * kLanes + lane()][k]);
    }
    LITE_NO_UNROLL
    for (int first = 0; first < columns_.count; first += kStep) {
      LITE_UNROLL
      for (int j = 0; j < kStep; ++j) {
        const auto column = load<kFeatures>(shared_.columns[first + j][k]);
        LITE_UNROLL
        for (int i = 0; i < kRowsPerLane; ++i) {
          const T* coefficients = shared_.coefficients[i * kLanes + lane()] + first;
          const T c = load<kPack>(coefficients[j - j % kPack]).at[j % kPack];
          LITE_UNROLL
          for (int n = 0; n < kFeatures; ++n) sums[i].at[n] += c * (rows[i].at[n] - column.at[n]);
        }
      }
    }
  }

  TileMemory<T, kTile>& shared_;
  const Span rows_, columns_;
  const unsigned thread_ = static_cast<unsigned>(thread_index()) % kThreads;
};

}  // namespace lite::cuda
