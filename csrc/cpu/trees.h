// The raw scores of boosted trees, for a vector of rows at a time and without branches.
#pragma once

#include "cpu/matrix.h"
#include "cpu/runtime.h"

namespace lite {
namespace {

// Each split selects between its children's values, from the last split up to the root. That visits
// every node, which is cheaper than following each row's path through a tree of a few leaves.
inline void predict_trees(const TreeArgs& trees, const float* x, Index row_count,
                          Index column_count, double* scores) {
  constexpr Index kVectors = 8, kRows = kVectors * kLanes<float>;
  const Index splits = trees.split_count;
  const Buffer<float> columns(round_up<float>(column_count) * kRows), values(splits * kRows),
      sums(trees.output_count * kRows);
  for (Index first = 0; first < row_count; first += kRows) {
    const Index rows = min(kRows, row_count - first), padded = round_up<float>(rows);
    pad_transposed<float>({x + first * column_count, column_count}, rows, column_count,
                          {columns + 0, kRows});
    fill(sums + 0, trees.output_count * kRows, 0.f);
    for (Index tree = 0; tree < trees.tree_count; ++tree) {
      const float* leaves = trees.leaves + tree * (splits + 1);
      for (Index node = splits - 1, split = (tree + 1) * splits - 1; node >= 0; --node, --split) {
        const float* column = columns + trees.columns[split] * kRows;
        const float threshold = trees.thresholds[split];
        const Index left = trees.left[split], right = trees.right[split];
        for (Index i = 0; i < padded; i += kLanes<float>) {
          const auto get_value = [&](Index child) {
            return child < 0 ? splat(leaves[~child]) : load(values + (child * kRows + i));
          };
          store(values + (node * kRows + i),
                load(column + i) <= threshold ? get_value(left) : get_value(right));
        }
      }
      float* const sum = sums + tree % trees.output_count * kRows;
      for (Index i = 0; i < padded; i += kLanes<float>) add_to(sum + i, load(values + i));
    }
    for (Index i = 0; i < rows; ++i) {
      for (Index k = 0; k < trees.output_count; ++k) *scores++ = sums[k * kRows + i];
    }
  }
}

}  // namespace
}  // namespace lite
