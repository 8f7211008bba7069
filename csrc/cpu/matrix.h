// Products and copies of matrices that fit in the cache.
#pragma once

#include "cpu/simd.h"

namespace lite {
namespace {

// Row-major, with `stride` values from one row to the next.
template <class T>
struct MatrixView {
  T* data;
  Index stride;
  T* operator[](Index row) const { return data + row * stride; }
  operator MatrixView<const T>() const { return {data, stride}; }
};

// The left factor of a product is read one value at a time, so it may have any layout.
template <class T>
struct StridedView {
  const T* data;
  Index row_stride, column_stride;
};
template <class T>
StridedView<std::remove_const_t<T>> as_strided(MatrixView<T> a) {
  return {a.data, a.stride, 1};
}
template <class T>
StridedView<std::remove_const_t<T>> as_transposed(MatrixView<T> a) {
  return {a.data, 1, a.stride};
}

// c = a b + addend, for a of (rows, depth) and b of (depth, columns), with columns in whole
// vectors. The addend may be absent, c itself, or one row with stride 0.
template <class T>
struct Product {
  Index rows, depth, columns;
  StridedView<T> a;
  MatrixView<const T> b;
  MatrixView<T> c;
  MatrixView<const T> addend = {nullptr, 0};

  void run() const { multiply_panels<kRegisters == 32 ? 4 : 2>(0); }

 private:
  template <int Vectors>
  void multiply_panels(Index j) const {
    // Rows per block: the kHeight x Vectors accumulators and their operands must fit in registers.
    constexpr int kHeight = Vectors == 1 || Vectors * 8 <= kRegisters - 8 ? 8 : 6;
    for (; j + Vectors * kLanes<T> <= columns; j += Vectors * kLanes<T>) {
      multiply_blocks<kHeight, Vectors>(0, j);
    }
    if constexpr (Vectors > 1) multiply_panels<Vectors - 1>(j);
  }

  template <int Height, int Vectors>
  void multiply_blocks(Index i, Index j) const {
    for (; i + Height <= rows; i += Height) multiply_block<Height, Vectors>(i, j);
    if constexpr (Height > 1) multiply_blocks<(Height > 4 ? 4 : Height / 2), Vectors>(i, j);
  }

  // Height x Vectors sums stay in registers for the whole depth.
  template <int Height, int Vectors>
  __attribute__((noinline)) void multiply_block(Index i, Index j) const {
    const Product p = *this;  // A copy, which the stores below cannot alias.
    Vec<T> sums[Height][Vectors] = {};
    const T *left = p.a.data + i * p.a.row_stride, *right = p.b.data + j;
    for (Index k = 0; k < p.depth; ++k, left += p.a.column_stride, right += p.b.stride) {
#pragma GCC unroll 8
      for (int row = 0; row < Height; ++row) {
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
          sums[row][v] += left[row * p.a.row_stride] * load(right + v * kLanes<T>);
        }
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < Height; ++row) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        const Index column = j + v * kLanes<T>;
        if (p.addend.data) sums[row][v] += load(p.addend[i + row] + column);
        store(p.c[i + row] + column, sums[row][v]);
      }
    }
  }
};

// Copies n values and fills their last vector with zeros.
template <class T>
inline void pad_row(const T* from, Index n, T* to) {
  for (Index j = 0; j < n; j += kLanes<T>) store(to + j, load_first(from + j, n - j));
}

// The same from finite float16 values. Shifting their bits into a float scales them by 2^-112.
inline void pad_row(const std::uint16_t* from, Index n, float* to) {
  store(to + round_up<float>(n) - kLanes<float>, Vec<float>{});
  for (Index j = 0; j < n; ++j) {
    const std::uint32_t half = from[j], bits = (half & 0x8000) << 16 | (half & 0x7FFF) << 13;
    float unscaled;
    std::memcpy(&unscaled, &bits, sizeof unscaled);
    to[j] = unscaled * 0x1p112f;
  }
}

template <class T>
inline void pad_rows(MatrixView<const T> from, Index rows, Index columns, MatrixView<T> to) {
  for (Index j = 0; j < columns; j += kLanes<T>) {
    for (Index i = 0; i < rows; ++i) store(to[i] + j, load_first(from[i] + j, columns - j));
  }
}

// The last columns are copied one by one, since a masked store is slow on AMD processors.
template <class T>
inline void unpad_rows(MatrixView<const T> from, Index rows, Index columns, MatrixView<T> to) {
  Index j = 0;
  for (; j + kLanes<T> <= columns; j += kLanes<T>) {
    for (Index i = 0; i < rows; ++i) store(to[i] + j, load(from[i] + j));
  }
  for (; j < columns; ++j) {
    for (Index i = 0; i < rows; ++i) to[i][j] = from[i][j];
  }
}

// Writes the transpose of a (rows, columns) matrix, with its rows padded with zeros.
template <class T>
void pad_transposed(MatrixView<const T> from, Index rows, Index columns, MatrixView<T> to) {
  for (Index i = 0; i < rows; i += kLanes<T>) {
    for (Index j = 0; j < columns; j += kLanes<T>) {
      Vec<T> square[kLanes<T>];
#pragma GCC unroll 16
      for (int k = 0; k < kLanes<T>; ++k) {
        square[k] = i + k < rows ? load_first(from[i + k] + j, columns - j) : Vec<T>{};
      }
      transpose<T>(square);
#pragma GCC unroll 16
      for (int k = 0; k < kLanes<T>; ++k) {
        if (j + k < columns) store(to[j + k] + i, square[k]);
      }
    }
  }
}

}  // namespace
}  // namespace lite
