// The effect stage's design matrix, whose rows are ramps of columns or products of two ramps.
#pragma once

#include "cpu/matrix.h"
#include "cpu/runtime.h"

namespace lite {
namespace {

// Writes each term on the observations [first, first + count), to a row of `design`.
inline void build_terms(const TermArgs& terms, Index first, Index count, MatrixView<float> design) {
  const auto make_ramp = [&](const RampArgs& ramps, Index k) {
    const float* values = terms.values + ramps.columns[k] * terms.stride + first;
    const Vec<float> low = splat(ramps.low[k]), high = splat(ramps.high[k]);
    const float origin = ramps.origin[k], slope = 1 / (ramps.high[k] - ramps.low[k]);
    return [=](Index i) {
      return (min(max(load_first(values + i, count - i), low), high) - origin) * slope;
    };
  };
  const Index single_count = terms.first.count - terms.second.count;
  for (Index k = 0; k < terms.first.count; ++k) {
    float* const row = design[k];
    const auto ramp = make_ramp(terms.first, k);
    if (k < single_count) {
      for (Index i = 0; i < count; i += kLanes<float>) store_first(row + i, count - i, ramp(i));
      continue;
    }
    const auto factor = make_ramp(terms.second, k - single_count);
    for (Index i = 0; i < count; i += kLanes<float>) {
      store_first(row + i, count - i, ramp(i) * factor(i));
    }
  }
}

inline void compute_terms(const TermArgs& terms, Index count, float* design) {
  build_terms(terms, 0, count, {design, count});
}

// products (vector_count, count) = weights (vector_count, terms) times the design matrix, of which
// only a cache-sized block exists at a time.
inline void multiply_terms(const TermArgs& terms, Index count, const float* weights,
                           Index vector_count, float* products) {
  constexpr Index kBlock = 128;
  const Index depth = terms.first.count;
  const Buffer<float> scratch((depth + vector_count) * kBlock);
  const MatrixView<float> design = {scratch + 0, kBlock}, sums = {design[depth], kBlock};
  fill(design.data, depth * kBlock, 0.f);
  for (Index first = 0; first < count; first += kBlock) {
    const Index size = min(kBlock, count - first);
    build_terms(terms, first, size, design);
    Product<float>{vector_count, depth, round_up<float>(size), {weights, depth, 1}, design, sums}
        .run();
    unpad_rows<float>(sums, vector_count, size, {products + first, count});
  }
}

}  // namespace
}  // namespace lite
