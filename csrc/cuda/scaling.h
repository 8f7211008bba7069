// The power-of-two scale factors applied to z and h on load, so that their squared differences stay
// in range. A power of two scales exactly, so the differences lose no precision.
#pragma once

#include <cmath>
#include <limits>

#include "cuda/block.h"

namespace lite::cuda {

template <class T>
constexpr T kMaxValue = std::numeric_limits<T>::max();
template <class T>
constexpr T kMinNormal = std::numeric_limits<T>::min();
template <class T>
constexpr int kMinExponent = std::numeric_limits<T>::min_exponent - 1;
template <class T>
constexpr int kMaxExponent = std::numeric_limits<T>::max_exponent - 1;
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// z is scaled to a spread of about 2^24, and h to about 1. In float, rows 1e-26 of the spread apart
// still have a normal d^2, and M / (D d_ij) stays finite.
constexpr int kZExponent = 24;
// A spread is at least this fraction of the largest entry, so that no scaled entry overflows.
template <class T>
constexpr T kMinRelativeSpread = kMinNormal<T> * (1 << (kZExponent + 2));

// Half the largest difference between rows and a reference row, over this lane's features.
template <class T>
class Spread {
 public:
  LITE_DEVICE void add_row(const T* row, const T* reference, Index width) {
    LITE_NO_UNROLL
    for (Index k = lane_index(); k < width; k += kLanes) {
      is_finite_ &= std::abs(row[k]) <= kMaxValue<T> && std::abs(reference[k]) <= kMaxValue<T>;
      max_difference_ = clamp_min(max_difference_, std::abs(row[k] / 2 - reference[k] / 2));
      max_difference_ = clamp_min(max_difference_, std::abs(row[k]) * kMinRelativeSpread<T>);
    }
  }

  // In the encoding of `Extents`.
  LITE_DEVICE int extent() const {
    return is_finite_ ? std::ilogb(max_difference_) - kMinExponent<T> : kNotFinite;
  }

 private:
  T max_difference_ = kMinNormal<T>;
  bool is_finite_ = true;
};

// The factor that scales a spread to just under 2^exponent, within T's range. NaN if not finite.
template <class T>
LITE_DEVICE T compute_scale(int extent, int exponent) {
  if (extent == kNotFinite) return static_cast<T>(kNaN);
  return std::ldexp(T{1}, clamp_max(exponent - (extent + kMinExponent<T> + 1), kMaxExponent<T>));
}

}  // namespace lite::cuda
