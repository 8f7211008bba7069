// The part of a network's first layer that reads ramps of its input columns.
//
// A run of ascending, disjoint ramps of one column, times their weights, is a piecewise linear
// function of that column. The layer tabulates it at the knots and interpolates, so that a row
// costs two table rows per run, however many ramps it has. The backward pass is the transpose.
#pragma once

#include <limits>

#include "cpu/matrix.h"
#include "cpu/runtime.h"

namespace lite {
namespace {

// The ramps of one block of rows.
class RampInputs {
 public:
  static Index count_tape(const DenseArgs& args, Index row_count) {
    return 2 * args.ramp_count * round_up<float>(row_count);
  }

  // `table` must hold ramp_count + 2 padded rows of the layer's output.
  RampInputs(const DenseArgs& args, Index row_count, float* tape, float* table)
      : count_(args.ramp_count),
        row_count_(row_count),
        output_count_(args.widths[1]),
        columns_(args.ramp_columns),
        knots_{args.knots, args.ramp_count},
        tape_{tape, round_up<float>(row_count)},
        table_{table, round_up<float>(output_count_)} {}

  // Records each row's interval in each run, and its fraction of that interval.
  void locate_rows(MatrixView<const float> x) const {
    for_each_run([&](const Run run) {
      const Index stride = tape_.stride;
      float *const values = run.fractions, *const positions = run.intervals;
      store(values + stride - kStep, Vec<float>{});
      for (Index i = 0; i < row_count_; ++i) values[i] = x[i][columns_[run.first]];
      fill(positions, stride, 0.f);
      for (Index k = run.first; k < run.first + run.size; ++k) {
        const float low = knots_[kLow][k];
        const float scale = min(1 / (knots_[kHigh][k] - low), kMaxFloat);
        for (Index i = 0; i < stride; i += kStep) {
          const Vec<float> fraction = (load(values + i) - low) * scale;
          add_to(positions + i, min(max(fraction, Vec<float>{}), splat(1.f)));
        }
      }
      for (Index i = 0; i < stride; i += kStep) {
        const Vec<float> position = load(positions + i);
        const auto interval = __builtin_convertvector(position, Vec<std::int32_t>);
        store(run.fractions + i, position - __builtin_convertvector(interval, Vec<float>));
        std::memcpy(run.intervals + i, &interval, sizeof interval);
      }
    });
  }

  // `weights` has a row for each ramp.
  void add_outputs(MatrixView<const float> weights, MatrixView<float> out) const {
    for_each_run([&](const Run run) {
      for (Index j = 0; j < output_count_; j += kStep) {
        const auto load_weights = [&](Index k) {
          return load_first(weights[run.first + k] + j, output_count_ - j);
        };
        Vec<float> sum{};
        for (Index k = 0; k < run.size; ++k) sum += get_bottom(run.first + k) * load_weights(k);
        for (Index k = 0; k < run.size + 2; ++k) {
          store(table_[k] + j, sum);
          if (k < run.size) sum += get_height(run.first + k) * load_weights(k);
        }
      }
      for_each_cell(run, out, [](float* cell, float* below, float* above, float fraction) {
        add_to(cell, load(below) + fraction * (load(above) - load(below)));
      });
    });
  }

  void compute_gradient(MatrixView<float> delta, MatrixView<float> dweights) const {
    for_each_run([&](const Run run) {
      fill(table_.data, (run.size + 2) * table_.stride, 0.f);
      for_each_cell(run, delta, [](float* cell, float* below, float* above, float fraction) {
        const Vec<float> whole = load(cell), upper = fraction * whole;
        add_to(below, whole - upper);
        add_to(above, upper);
      });
      for (Index j = 0; j < output_count_; j += kStep) {
        for (Index k = run.size - 1; k >= 0; --k) add_to(table_[k] + j, load(table_[k + 1] + j));
        for (Index k = 0; k < run.size; ++k) {
          store_first(dweights[run.first + k] + j, output_count_ - j,
                      get_bottom(run.first + k) * load(table_[0] + j) +
                          get_height(run.first + k) * load(table_[k + 1] + j));
        }
      }
    });
  }

 private:
  static constexpr int kStep = kLanes<float>;
  static constexpr float kMaxFloat = std::numeric_limits<float>::max();
  static constexpr Index kMaxRunSize = 16;  // bounds the rounding error of a position
  enum Knot { kLow, kHigh, kCentre, kSlope };

  struct Run {
    Index first, size;             // of its ramps
    float *intervals, *fractions;  // one for each row; the intervals are stored as int32
  };

  template <class Visit>
  void for_each_run(const Visit& visit) const {
    for (Index first = 0, end, index = 0; first < count_; first = end, index += 2) {
      for (end = first + 1; end < min(count_, first + kMaxRunSize) && extends_run(end);) ++end;
      visit(Run{first, end - first, tape_[index], tape_[index + 1]});
    }
  }

  bool extends_run(Index k) const {
    return columns_[k] == columns_[k - 1] && knots_[kLow][k - 1] < knots_[kHigh][k - 1] &&
           knots_[kHigh][k - 1] <= knots_[kLow][k];
  }

  // Visits each vector of `cells`, with those of the table at the two ends of its row's interval.
  template <class Visit>
  void for_each_cell(const Run run, const MatrixView<float> cells, const Visit& visit) const {
    const MatrixView<float> table = table_;  // A copy, which the stores cannot alias.
    const auto visit_rows = [&](Index first, auto vector_count) {
      for (Index i = 0, row_count = row_count_; i < row_count; ++i) {
        std::int32_t interval;
        std::memcpy(&interval, run.intervals + i, sizeof interval);
        const float fraction = run.fractions[i];
        for (Index j = first; j < first + vector_count * kStep; j += kStep)
          visit(cells[i] + j, table[interval] + j, table[interval + 1] + j, fraction);
      }
    };
    Index j = 0;
    for (; j + kStep < table.stride; j += 2 * kStep)
      visit_rows(j, std::integral_constant<int, 2>{});
    if (j < table.stride) visit_rows(j, std::integral_constant<int, 1>{});
  }

  float get_bottom(Index k) const {
    return (knots_[kLow][k] - knots_[kCentre][k]) * knots_[kSlope][k];
  }
  float get_height(Index k) const {
    return (knots_[kHigh][k] - knots_[kLow][k]) * knots_[kSlope][k];
  }

  const Index count_, row_count_, output_count_;
  const std::int32_t* const columns_;
  const MatrixView<const float> knots_;
  const MatrixView<float> tape_, table_;
};

}  // namespace
}  // namespace lite
