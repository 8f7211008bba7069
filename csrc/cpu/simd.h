// SIMD vectors of the target's widest register size, and elementary functions on them.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "cpu/kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

namespace lite {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#define LITE_X86(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#define LITE_X86(name) _mm256_##name
#elif defined(__SSE2__)
constexpr int kVectorBytes = 16, kRegisters = 16;
#define LITE_X86(name) _mm_##name
#else
constexpr int kVectorBytes = 16, kRegisters = 32;
#endif

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vec = typename VectorOf<T>::Type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
constexpr T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
constexpr T max(T a, T b) {
  return a > b ? a : b;
}
constexpr Index ceil_div(Index n, Index step) { return (n + step - 1) / step; }
// n rounded up to a multiple of the lane count.
template <class T>
constexpr Index round_up(Index n) {
  return ceil_div(n, kLanes<T>) * kLanes<T>;
}

template <class T>
inline Vec<T> splat(T x) {
  return x - Vec<T>{};
}
template <class T>
inline Vec<T> load(const T* from) {
  Vec<T> v;
  std::memcpy(&v, from, sizeof v);
  return v;
}
template <class T>
inline void store(T* to, Vec<T> v) {
  std::memcpy(to, &v, sizeof v);
}
template <class T>
inline void add_to(T* to, Vec<T> v) {
  store(to, load(to) + v);
}

#ifdef __AVX2__
inline __m256i make_lane_mask(Index n) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(n), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

// The first n values (all lanes if n is larger), then zeros. Memory past them is not touched.
template <class T>
inline Vec<T> load_first(const T* from, Index n) {
  if (n >= kLanes<T>) return load(from);
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << n) - 1, from);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(from, make_lane_mask(n));
#endif
  Vec<T> v{};
  for (int lane = 0; lane < kLanes<T>; ++lane) v[lane] = lane < n ? from[lane] : 0;
  return v;
}
template <class T>
inline void store_first(T* to, Index n, Vec<T> v) {
  if (n >= kLanes<T>) return store(to, v);
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_ps(to, (1u << n) - 1, v);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_maskstore_ps(to, make_lane_mask(n), v);
#endif
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < n) to[lane] = v[lane];
  }
}

#ifdef __aarch64__
inline Vec<float> sqrt(Vec<float> x) { return vsqrtq_f32(x); }
inline Vec<double> sqrt(Vec<double> x) { return vsqrtq_f64(x); }
#elif defined(__AVX512F__)
// The unmasked forms trigger GCC 12's uninitialised-value warning.
inline Vec<float> sqrt(Vec<float> x) { return _mm512_maskz_sqrt_ps(0xFFFF, x); }
inline Vec<double> sqrt(Vec<double> x) { return _mm512_maskz_sqrt_pd(0xFF, x); }
#else
inline Vec<float> sqrt(Vec<float> x) { return LITE_X86(sqrt_ps)(x); }
inline Vec<double> sqrt(Vec<double> x) { return LITE_X86(sqrt_pd)(x); }
#endif

// GCC compiles the templates to a comparison and a blend if an operand is constant.
#if defined(__SSE2__) && !defined(__AVX512F__)
inline Vec<float> min(Vec<float> a, Vec<float> b) { return LITE_X86(min_ps)(a, b); }
inline Vec<float> max(Vec<float> a, Vec<float> b) { return LITE_X86(max_ps)(a, b); }
#endif

// One bit per lane, set where a < b.
template <class V>
inline std::uint64_t compare_less(V a, V b) {
  constexpr int kSize = sizeof(a[0]);
#if defined(__AVX512F__)
  if constexpr (kSize == 4) return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
  if constexpr (kSize == 8) return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ);
#elif defined(__SSE2__)
  if constexpr (kSize == 4) return LITE_X86(movemask_ps)(V(a < b));
  if constexpr (kSize == 8) return LITE_X86(movemask_pd)(V(a < b));
#else
  std::uint64_t bits = 0;
  for (int lane = 0; lane < kVectorBytes / kSize; ++lane) bits |= (a < b)[lane] & (1 << lane);
  return bits;
#endif
}

// Lanes a[First], b[First], a[First + 1], b[First + 1], ...
template <int First, class V, int... Lane>
inline V interleave(V a, V b, std::integer_sequence<int, Lane...>) {
  constexpr int n = sizeof...(Lane);
#ifdef __clang__
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * n)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(First + Lane / 2 + Lane % 2 * n)...});
#endif
}

// Transposes a square of kLanes vectors in place.
template <class T>
inline void transpose(Vec<T>* square) {
  constexpr int n = kLanes<T>;
  constexpr std::make_integer_sequence<int, n> lanes;
#pragma GCC unroll 4
  for (int round = 1; round < n; round *= 2) {
    Vec<T> next[n];
#pragma GCC unroll 8
    for (int i = 0; i < n / 2; ++i) {
      next[2 * i] = interleave<0>(square[i], square[i + n / 2], lanes);
      next[2 * i + 1] = interleave<n / 2>(square[i], square[i + n / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < n; ++i) square[i] = next[i];
  }
}

template <class V>
inline auto sum_lanes(V v) {
  using T = decltype(+v[0]);
  if constexpr (sizeof(V) == 2 * sizeof(T)) {
    return v[0] + v[1];
  } else {
    typedef T Half __attribute__((vector_size(sizeof(V) / 2)));
    Half halves[2];
    std::memcpy(halves, &v, sizeof v);
    return sum_lanes(halves[0] + halves[1]);
  }
}

// exp(x) = power * (1 + correction) for x <= 0, with power = 2^n and |correction| < 0.42. `power`
// is 0 where exp(x) would be subnormal, and a NaN propagates through `correction`.
template <class T>
struct Exponential {
  Vec<T> power, correction;

  explicit Exponential(Vec<T> x) {
    constexpr bool kIsFloat = sizeof(T) == 4;
    constexpr int kMantissa = kIsFloat ? 23 : 52, kBias = kIsFloat ? 127 : 1023;
    constexpr T kLn2High = 0.693145751953125, kLn2Low = 1.42860682030941723212e-6;
    constexpr T kMinArgument = -kBias * (kLn2High + kLn2Low);
    // Adding this rounds to an integer and leaves n + bias in the lowest bits.
    constexpr T kRoundingBias = T(3ull << (kMantissa - 1)) + kBias;
    using Bits = Vec<std::conditional_t<kIsFloat, std::uint32_t, std::uint64_t>>;

    x = max(splat(kMinArgument), x);
    const Vec<T> rounded = x * T(1.4426950408889634) + kRoundingBias, n = rounded - kRoundingBias;
    const Vec<T> reduced = x - n * kLn2High - n * kLn2Low;
    power = Vec<T>(Bits(rounded) << kMantissa);
    correction = reduced * evaluate_taylor<1, kIsFloat ? 6 : 12>(reduced);
  }

 private:
  // The sum of x^(k - First) / k! for an even number of k from First to Last. Taking the terms in
  // pairs halves the chain of dependent operations.
  template <int First, int Last>
  static Vec<T> evaluate_taylor(Vec<T> x) {
    const Vec<T> pair = T(1 / factorial(First)) + x * T(1 / factorial(First + 1));
    if constexpr (First + 1 == Last) {
      return pair;
    } else {
      return pair + x * x * evaluate_taylor<First + 2, Last>(x);
    }
  }
  static constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }
};

// For x <= 0. Relative error below 3e-7 in float and 5e-16 in double; subnormal results are 0.
template <class T>
inline Vec<T> exp(Vec<T> x) {
  const Exponential<T> e(x);
  return e.power * e.correction + e.power;
}

// For any x. Relative error below 1e-6, also near 0.
inline Vec<float> elu(Vec<float> x) {
  const Exponential<float> e(x);
  return x > 0 ? x : e.power * e.correction + (e.power - 1);
}

}  // namespace
}  // namespace lite
