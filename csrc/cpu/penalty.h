// The Laplacian penalty on the CPU. With q_ij = |h_i - h_j|^2, three sweeps over the pairs i < j:
//
//   1. D = sum d_ij, which gives sigma
//   2. E = sum A_ij q_ij and M = sum A_ij q_ij d_ij^2, which give the value E / b^2
//   3. dh_i = 2 / b^2           sum_j A_ij (h_i - h_j)
//      dz_i = 1 / (sigma b)^2   sum_j w_ij (z_i - z_j),   w_ij = M / (D d_ij) - A_ij q_ij
//
// The first term of w is the derivative through sigma. Knowing M before sweep 3 lets one matrix
// product compute both terms.
//
// Tiling. Pairs form 64 x 64 tiles, upper triangle only. Their distances are Gram products of
// centred rows, kept in a bounded cache and recomputed past it. A Gram product cancels when two
// rows are much closer to each other than to the centre, so such "near" pairs take both distance
// and gradient from differences of the original rows.
//
// Threads. The panels of 64 rows are paired by a round-robin schedule, so each is in one tile per
// round, and a tile waits until its panels have finished the previous round. Threads never write to
// the same output at once, and every sum has a fixed order: results are bitwise identical for any
// thread count. A round's tiles are ordered by their distance from a centre that moves by one panel
// each round, so only a panel or two per thread move between caches.
#pragma once

#include <initializer_list>
#include <limits>

#include "cpu/matrix.h"
#include "cpu/runtime.h"

namespace lite {
namespace {

constexpr Index kPanel = 64;             // rows; a tile's near pairs take one 64-bit mask per row
constexpr Index kCacheBytes = 16 << 20;  // of distances: trades memory for recomputation
// A pair is near when d^2 < kNearThreshold (|z_i|^2 + |z_j|^2), so others lose at most five bits.
constexpr double kNearThreshold = 1.0 / 32;

// Computes one member at a time, reusing its scratch memory.
template <class T>
class Penalty {
 public:
  Penalty(const PenaltyArgs<T>& args, int threads, Index cache_bytes)
      : args_(args),
        threads_(threads),
        b_(args.b),
        panel_count_(ceil_div(b_, kPanel)),
        r_(args.r),
        m_(args.m),
        stride_(round_up<T>(r_)),
        padded_b_(panel_count_ * kPanel),
        cached_tiles_(min<Index>(count_tiles(), cache_bytes / sizeof(Distances))),
        centre_(stride_),
        original_(b_ * stride_),
        centred_(b_ * stride_),
        centred_columns_(padded_b_ * r_),
        weighted_sum_(args.dbandwidth ? b_ * stride_ : 0),
        norms_(padded_b_),
        validity_(padded_b_),
        degree_(padded_b_),
        h_(m_ * padded_b_),
        dh_(m_ * padded_b_),
        states_(panel_count_),
        distances_(cached_tiles_ + threads),
        tickets_(threads),
        row_indices_(b_),
        unmasked_z_(args.mask ? b_ * r_ : 0),
        unmasked_h_(args.mask ? b_ * m_ : 0) {}

  void run(Index member) {
    const double bandwidth = args_.bandwidths ? args_.bandwidths[member] : args_.bandwidth;
    const Inputs inputs = select_rows(member);
    const T *z = inputs.z, *h = inputs.h;
    if (!(bandwidth > 0 && bandwidth <= kMaxValue<double> && is_finite(z, r_) &&
          is_finite(h, m_))) {
      return write_constant(member, std::numeric_limits<T>::quiet_NaN());
    }
    if (b_ < 2) return write_constant(member, 0);
    const double z_scale = compute_centre_and_scale(z);
    parallel_for(panel_count_, threads_,
                 [&](Index panel, int) { pack_panel(panel, z, h, z_scale); });

    is_cache_filled_ = false;
    if (args_.relative) for_each_tile([&](const Tile& tile) { add_distances(tile); });
    const double distance = sum_panels(&PanelState::distance);
    const double pair_count = 0.5 * b_ * (b_ - 1), b2 = double(b_) * b_;
    double sigma = bandwidth * z_scale;
    if (args_.relative) sigma = distance > 0 ? bandwidth * distance / pair_count : 1;
    const double precision = min<double>(1 / (sigma * sigma), kMaxValue<T>);

    exponent_ = -precision / 2;
    for_each_tile([&](const Tile& tile) { add_energy(tile); });
    args_.value[member] = sum_panels(&PanelState::energy) / b2;
    if (!args_.dbandwidth) return;

    const double moment = sum_panels(&PanelState::moment);
    sigma_term_ = distance > 0 ? moment / distance : 0;
    for_each_tile([&](const Tile& tile) { add_gradients(tile); });
    args_.dbandwidth[member] = moment * precision / b2 / bandwidth;
    parallel_for(panel_count_, threads_, [&](Index panel, int) {
      write_gradients(panel, min(precision / b2 * z_scale, kMaxValue<double>), 2 / b2);
    });
  }

 private:
  using V = Vec<T>;
  static constexpr int kStep = kLanes<T>;
  template <class U>
  static constexpr U kMaxValue = std::numeric_limits<U>::max();

  struct alignas(64) PanelState {
    double distance, energy, moment;  // partial sums
    Counter round;                    // of the current sweep
  };
  struct Pairing {
    Index round, first, second;  // two panels, with first <= second
  };
  struct Distances {
    T squared[kPanel][kPanel];   // 0 for columns past the last row
    std::uint64_t near[kPanel];  // one bit per column
  };
  struct Tile {
    Index i, j;           // its first row and column
    Index rows, columns;  // counts, below kPanel at the edge
    const Distances* distances;
    // A diagonal tile holds each of its pairs twice, and so is its own transpose.
    bool is_diagonal() const { return i == j; }
    double pair_weight() const { return is_diagonal() ? 0.5 : 1; }
  };

  struct Inputs {
    const T *z, *h;
  };

  // Sets b_ to the number of unmasked rows and returns them contiguously, so that the sweeps need
  // no mask and spend no time on masked rows. Writes the masked rows' zero gradients.
  Inputs select_rows(Index member) {
    const Index first = member * args_.b;
    b_ = 0;
    for (Index row = first; row < first + args_.b; ++row) {
      if (!args_.mask || args_.mask[row]) {
        row_indices_[b_++] = row;
      } else if (args_.dbandwidth) {
        fill_gradients(row, 0);
      }
    }
    panel_count_ = ceil_div(b_, kPanel);
    if (b_ == args_.b) return {args_.z + first * r_, args_.h + first * m_};
    for (Index i = 0; i < b_; ++i) {
      copy(args_.z + row_indices_[i] * r_, r_, unmasked_z_ + i * r_);
      copy(args_.h + row_indices_[i] * m_, m_, unmasked_h_ + i * m_);
    }
    return {unmasked_z_ + 0, unmasked_h_ + 0};
  }

  bool is_finite(const T* x, Index width) const {
    decltype(V{} != 0) non_finite{};
    for (Index i = 0; i < b_ * width; i += kStep)
      non_finite |= 0 * load_first(x + i, b_ * width - i) != 0;
    return sum_lanes(non_finite) == 0;
  }

  // Returns a power of two that brings the centred rows to about 1, so that their squares neither
  // overflow nor underflow.
  double compute_centre_and_scale(const T* z) {
    V max_offset{};
    const T inverse_b = T(1) / b_;
    for (Index k = 0; k < r_; k += kStep) {
      const V first = load_first(z + k, r_ - k);
      V shift{};
      for (Index i = 0; i < b_; ++i) {
        const V offset = load_first(z + i * r_ + k, r_ - k) - first;
        const V magnitude = offset < 0 ? -offset : offset;
        shift += offset * inverse_b;
        max_offset = magnitude > max_offset ? magnitude : max_offset;
      }
      store(centre_ + k, first + shift);
    }
    double largest = 0;
    for (int lane = 0; lane < kStep; ++lane) largest = max<double>(largest, max_offset[lane]);
    int exponent;
    __builtin_frexp(largest, &exponent);
    return __builtin_ldexp(1, -max(exponent, std::numeric_limits<T>::min_exponent));
  }

  void pack_panel(Index panel, const T* z, const T* h, T z_scale) {
    const Index first = panel * kPanel, rows = min(kPanel, b_ - first);
    fill<T>(norms_ + first, kPanel, 0);
    for (Index i = first; i < first + rows; ++i) {
      V norm{};
      for (Index k = 0; k < r_; k += kStep) {
        const V row = load_first(z + i * r_ + k, r_ - k),
                centred = (row - load(centre_ + k)) * z_scale;
        store(original_ + (i * stride_ + k), row * z_scale);
        store(centred_ + (i * stride_ + k), centred);
        if (args_.dbandwidth) store(weighted_sum_ + (i * stride_ + k), V{});
        norm += centred * centred;
      }
      norms_[i] = sum_lanes(norm);
    }
    pad_transposed<T>(get_centred(first), rows, r_, get_centred_columns(first));
    pad_transposed<T>({h + first * m_, m_}, rows, m_, {h_ + first, padded_b_});
    for (Index i = first; i < first + kPanel; ++i) validity_[i] = i < b_;
    for (Index k = 0; k < m_; ++k) fill<T>(dh_ + (k * padded_b_ + first), kPanel, 0);
    fill<T>(degree_ + first, kPanel, 0);
    states_[panel] = {};
  }

  // The round-robin schedule (circle method). An odd number of panels form a cycle, and each round
  // pairs those at equal distances from its centre. The centre is paired with itself or, if the
  // panel count is even, with the last panel. In that case the diagonal tiles, which are cheaper,
  // get a round of their own, which has the slots of two others.
  Pairing get_pairing(Index slot) const {
    const Index cycle = (panel_count_ - 1) | 1, round_size = cycle / 2 + 1;
    const Index round = min(slot / round_size, cycle), task = slot - round * round_size;
    if (round == cycle) return {round, task, task};
    const Index first = (round + cycle - task) % cycle;
    const Index second = task == 0 && cycle < panel_count_ ? cycle : (round + task) % cycle;
    return {round, min(first, second), max(first, second)};
  }

  template <class Visit>
  void for_each_tile(const Visit& visit) {
    for (Index panel = 0; panel < panel_count_; ++panel) states_[panel].round = {};
    const Index round_size = ceil_div(panel_count_, 2);
    parallel_for_rounds(count_tiles() / round_size, round_size, threads_, tickets_ + 0,
                        [&](Index slot, int thread) {
                          const auto [round, first, second] = get_pairing(slot);
                          const Index i = first * kPanel, j = second * kPanel;
                          Distances* distances =
                              distances_ + (slot < cached_tiles_ ? slot : cached_tiles_ + thread);
                          const Tile tile = {i, j, min(kPanel, b_ - i), min(kPanel, b_ - j),
                                             distances};
                          if (slot >= cached_tiles_ || !is_cache_filled_)
                            compute_distances(tile, *distances);
                          for (const Index panel : {first, second})
                            states_[panel].round.wait_until(round);
                          visit(tile);
                          states_[first].round.increment();
                          if (!tile.is_diagonal()) states_[second].round.increment();
                        });
    is_cache_filled_ = true;
  }

  Index count_tiles() const { return panel_count_ * (panel_count_ + 1) / 2; }

  void compute_distances(const Tile tile, Distances& out) const {
    Product<T>{tile.rows,
               r_,
               round_up<T>(tile.columns),
               as_strided(get_centred(tile.i)),
               get_centred_columns(tile.j),
               {out.squared[0], kPanel}}
        .run();
    const T *norms = norms_ + tile.j, *validity = validity_ + tile.j;
    for (Index i = 0; i < tile.rows; ++i) {
      const T row_norm = norms_[tile.i + i];
      std::uint64_t near = 0;
      for (Index j = 0; j < tile.columns; j += kStep) {
        const V norm_sum = (row_norm + load(norms + j)) * load(validity + j);
        const V squared = norm_sum - 2 * load(out.squared[i] + j);
        near |= compare_less(squared, norm_sum * T(kNearThreshold)) << j;
        store(out.squared[i] + j, squared);
      }
      out.near[i] = near;
    }
    for_each_near_pair(tile, [&](Index i, Index j, const T* z_i, const T* z_j) {
      V squared{};
      for (Index k = 0; k < r_; k += kStep) {
        const V difference = load(z_i + k) - load(z_j + k);
        squared += difference * difference;
      }
      out.squared[i][j] = sum_lanes(squared);
    });
  }

  template <class Visit>
  void for_each_near_pair(const Tile tile, const Visit& visit) const {
    const MatrixView<const T> rows = {original_ + tile.i * stride_, stride_};
    const MatrixView<const T> columns = {original_ + tile.j * stride_, stride_};
    for (Index i = 0; i < tile.rows; ++i) {
      for (std::uint64_t bits = tile.distances->near[i]; bits; bits &= bits - 1) {
        const Index j = __builtin_ctzll(bits);
        visit(i, j, rows[i], columns[j]);
      }
    }
  }

  void add_distances(const Tile tile) {
    V sum{};
    for (Index i = 0; i < tile.rows; ++i) {
      V row{};
      for (Index j = 0; j < tile.columns; j += kStep) {
        row += sqrt(load(tile.distances->squared[i] + j));
      }
      sum += row;
    }
    states_[tile.i / kPanel].distance += tile.pair_weight() * sum_lanes(sum);
  }

  // Writes A for a whole tile: a loop this short lets the processor overlap many exponentials.
  // `interleaved` runs in the same loop and can use the divide unit, which is otherwise idle.
  template <class Interleaved>
  void compute_adjacency(const Tile tile, T (*out)[kPanel], const Interleaved& interleaved) const {
    const T exponent = exponent_;
    for (Index j = 0; j < tile.columns; j += kStep) {
      const V validity = load(validity_ + (tile.j + j));
      for (Index i = 0; i < tile.rows; ++i) {
        const V squared = load(tile.distances->squared[i] + j);
        interleaved(i, j, squared);
        store(out[i] + j, validity * exp<T>(exponent * squared));
      }
    }
  }

  void add_energy(const Tile tile) {
    alignas(64) T a[kPanel][kPanel];
    compute_adjacency(tile, a, [](Index, Index, V) {});
    V energy{}, moment{};
    for (Index i = 0; i < tile.rows; ++i) {
      V q[kPanel / kStep] = {}, row_energy{}, row_moment{};
      for (const T *h = h_ + 0, *end = h_ + m_ * padded_b_; h < end; h += padded_b_) {
        for_each_vector(tile, [&](int v) {
          const V difference = h[tile.i + i] - load(h + tile.j + v * kStep);
          q[v] += difference * difference;
        });
      }
      for_each_vector(tile, [&](int v) {
        const V term = load(a[i] + v * kStep) * q[v];
        row_energy += term;
        row_moment += term * load(tile.distances->squared[i] + v * kStep);
      });
      energy += row_energy;
      moment += row_moment;
    }
    states_[tile.i / kPanel].energy += tile.pair_weight() * sum_lanes(energy);
    states_[tile.i / kPanel].moment += tile.pair_weight() * sum_lanes(moment);
  }

  // Visits the vectors in a row of the tile. Unrolled, so arrays indexed by them stay in registers.
  template <class Visit>
  static void for_each_vector(const Tile tile, const Visit& visit) {
#pragma GCC unroll 8
    for (int v = 0; v < kPanel / kStep; ++v) {
      if (v * kStep >= tile.columns) break;
      visit(v);
    }
  }

  // Adds the row sums of term(i, j) to row_sums[tile.i + i], and `column_sign` times its column
  // sums to row_sums[tile.j + j].
  template <class Term>
  static void add_marginal_sums(const Tile tile, T* row_sums, T column_sign, const Term& term) {
    V columns[kPanel / kStep] = {};
    for (Index i = 0; i < tile.rows; ++i) {
      V row{};
      for_each_vector(tile, [&](int v) {
        const V value = term(i, v * kStep);
        row += value;
        columns[v] += value;
      });
      row_sums[tile.i + i] += sum_lanes(row);
    }
    if (tile.is_diagonal()) return;
    for (int v = 0; v < kPanel / kStep; ++v)
      add_to(row_sums + tile.j + v * kStep, column_sign * columns[v]);
  }

  // Accumulates dz_i as degree_i z_i - weighted_sum_i, with degree_i = sum_j w_ij and
  // weighted_sum_i = sum_j w_ij z_j.
  void add_gradients(const Tile tile) {
    alignas(64) T a[kPanel][kPanel], w[kPanel][kPanel];
    compute_adjacency(tile, a, [&w, sigma_term = sigma_term_](Index i, Index j, V squared) {
      store(w[i] + j, squared > 0 ? sigma_term / sqrt(squared) : V{});
    });
    for (Index k = 0; k < m_; ++k) {
      const T *h_i = h_ + (k * padded_b_ + tile.i), *h_j = h_ + (k * padded_b_ + tile.j);
      add_marginal_sums(tile, dh_ + k * padded_b_, -1, [&, h_i, h_j](Index i, Index j) {
        const V difference = h_i[i] - load(h_j + j), term = load(a[i] + j) * difference;
        add_to(w[i] + j, -term * difference);
        return term;
      });
    }

    const MatrixView<T> sum_i = {weighted_sum_ + tile.i * stride_, stride_};
    const MatrixView<T> sum_j = {weighted_sum_ + tile.j * stride_, stride_};
    for_each_near_pair(tile, [&](Index i, Index j, const T* z_i, const T* z_j) {
      const T weight = w[i][j];
      w[i][j] = 0;
      if (tile.is_diagonal() && j <= i) return;
      for (Index k = 0; k < sum_i.stride; k += kStep) {
        const V term = weight * (load(z_i + k) - load(z_j + k));
        add_to(sum_i[i] + k, -term);
        add_to(sum_j[j] + k, term);
      }
    });
    add_marginal_sums(tile, degree_ + 0, 1, [&](Index i, Index j) { return load(w[i] + j); });

    const MatrixView<T> weights = {w[0], kPanel};
    Product<T>{tile.rows,           tile.columns, stride_, as_strided(weights),
               get_centred(tile.j), sum_i,        sum_i}
        .run();
    if (tile.is_diagonal()) return;
    Product<T>{tile.columns,        tile.rows, stride_, as_transposed(weights),
               get_centred(tile.i), sum_j,     sum_j}
        .run();
  }

  void write_gradients(Index panel, double z_factor, double h_factor) const {
    for (Index i = panel * kPanel; i < min(b_, (panel + 1) * kPanel); ++i) {
      T *dz = args_.dz + row_indices_[i] * r_, *dh = args_.dh + row_indices_[i] * m_;
      const T degree = degree_[i], *z = centred_ + i * stride_,
              *weighted_sum = weighted_sum_ + i * stride_;
      for (Index k = 0; k < r_; ++k) dz[k] = z_factor * (degree * z[k] - weighted_sum[k]);
      for (Index k = 0; k < m_; ++k) dh[k] = h_factor * dh_[k * padded_b_ + i];
    }
  }

  void write_constant(Index member, T constant) const {
    args_.value[member] = constant;
    if (!args_.dbandwidth) return;
    args_.dbandwidth[member] = constant;
    for (Index i = 0; i < b_; ++i) fill_gradients(row_indices_[i], constant);
  }

  void fill_gradients(Index row, T constant) const {
    fill(args_.dz + row * r_, r_, constant);
    fill(args_.dh + row * m_, m_, constant);
  }

  double sum_panels(double PanelState::* field) const {
    double sum = 0;
    for (Index panel = 0; panel < panel_count_; ++panel) sum += states_[panel].*field;
    return sum;
  }

  MatrixView<T> get_centred(Index first) const { return {centred_ + first * stride_, stride_}; }
  MatrixView<T> get_centred_columns(Index first) const {
    return {centred_columns_ + first * r_, kPanel};
  }

  const PenaltyArgs<T> args_;
  const int threads_;
  Index b_, panel_count_;  // of the current member, without its masked rows
  const Index r_, m_, stride_, padded_b_, cached_tiles_;
  Buffer<T> centre_, original_, centred_, centred_columns_,
      weighted_sum_;                              // z and dz, in scaled units
  Buffer<T> norms_, validity_, degree_, h_, dh_;  // rows of padded_b_ values
  Buffer<PanelState> states_;                     // per panel
  Buffer<Distances> distances_;                   // the cache, then one spare tile per thread
  Buffer<Counter> tickets_;
  Buffer<Index> row_indices_;  // each row's index in the arguments
  Buffer<T> unmasked_z_, unmasked_h_;
  bool is_cache_filled_ = false;
  T exponent_ = 0, sigma_term_ = 0;
};

template <class T>
void compute_penalty(const PenaltyArgs<T>& args, int threads) {
  // A round has about one tile per two panels, and a thread needs enough work to amortise moving
  // rows between caches. Threads split one member if it has enough work for them; otherwise each
  // computes whole members.
  constexpr double kPairOverhead = 40,
                   kMinWorkPerThread = 6e6;  // in units of one pair's column of z
  const double work = 0.5 * args.b * args.b * (args.r + kPairOverhead);
  const Index threads_per_member = max(1.0, min(args.b / (2.0 * kPanel), work / kMinWorkPerThread));
  if (args.member_count == 1 || threads_per_member >= 4 * Index{threads}) {
    Penalty<T> worker(args, min<Index>(threads, threads_per_member), kCacheBytes);
    for (Index member = 0; member < args.member_count; ++member) worker.run(member);
    return;
  }
  const int worker_count = min<Index>(threads, args.member_count);
  bool out_of_memory = false;
  parallel_for(worker_count, worker_count, [&](Index task, int) {
    try {
      Penalty<T> worker(args, 1, kCacheBytes / worker_count);
      const Index end = (task + 1) * args.member_count / worker_count;
      for (Index member = task * args.member_count / worker_count; member < end; ++member)
        worker.run(member);
    } catch (const std::bad_alloc&) {
      __atomic_store_n(&out_of_memory, true, __ATOMIC_RELAXED);
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace
}  // namespace lite
