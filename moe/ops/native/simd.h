// Vectors of floats as wide as the CPU's, in the vector extensions that GCC and Clang share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX__)
#include <immintrin.h>
#endif

#define MOE_INLINE inline __attribute__((always_inline))
#define MOE_UNROLL _Pragma("GCC unroll 16")
#define MOE_UNROLL_4 _Pragma("GCC unroll 4")

namespace moe {

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

MOE_INLINE Vec splat(float x) { return x - Vec{}; }

// For a vector at any address. With memcpy, GCC would move it in halves on Intel's CPUs.
template <typename Vector>
struct __attribute__((packed, may_alias)) Unaligned {
  Vector value;
};

#if defined(__AVX2__) && !defined(__AVX512F__)
MOE_INLINE __m256i first_lanes(Index count) { return (__m256i)(Ints{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count)); }
#endif

// Reads no more than `count` elements. The other lanes are zero.
template <typename Vector = Vec, typename T>
MOE_INLINE Vector load(const T* from, Index count = kLanes) {
  if (count >= kLanes) return reinterpret_cast<const Unaligned<Vector>*>(from)->value;
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)  // Which does not see through a mask.
  if constexpr (std::is_same_v<T, float>) return _mm512_maskz_loadu_ps((1 << count) - 1, from);
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  if constexpr (std::is_same_v<T, float>) return _mm256_maskload_ps(from, first_lanes(count));
#endif
  Vector part{};
  std::memcpy(&part, from, count * sizeof(T));
  return part;
}

MOE_INLINE void store(float* to, Vec x, Index count = kLanes) {
  if (count >= kLanes) {
    reinterpret_cast<Unaligned<Vec>*>(to)->value = x;
  } else {
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
    _mm512_mask_storeu_ps(to, (1 << count) - 1, x);
#else
    Vec part = x;  // A copy, so that only this branch needs the vector in memory.
    std::memcpy(to, &part, count * sizeof(float));
#endif
  }
}

MOE_INLINE void store(int32_t* to, Ints x) { reinterpret_cast<Unaligned<Ints>*>(to)->value = x; }

template <int kSize, int... kLane>
MOE_INLINE Vec swap_neighbours(Vec x, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(x, x, (kLane ^ kSize)...);
#else
  return __builtin_shuffle(x, Ints{(kLane ^ kSize)...});
#endif
}

// By halves, or each addition would wait for the one before.
template <int kSize = kLanes / 2>
MOE_INLINE float sum(Vec x) {
  x += swap_neighbours<kSize>(x, std::make_integer_sequence<int, kLanes>());
  if constexpr (kSize > 1) return sum<kSize / 2>(x);
  return x[0];
}

// Both pass on a NaN in `x`, since the trainer relies on seeing one.
MOE_INLINE Vec at_most(Vec x, Vec limit) { return x > limit ? limit : x; }
MOE_INLINE Vec at_least(Vec x, Vec limit) { return x < limit ? limit : x; }

// As 2^n * e^r with |r| <= ln(2) / 2, where seven terms of the series reach float32's precision.
MOE_INLINE Vec exp(Vec x) {
  constexpr float kRounder = (3 << 22) + 127;  // Adding it leaves n in the low bits, biased as an exponent is.
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  Vec bounded = at_most(x, splat(88));
  Vec shifted = bounded * 1.44269504f + kRounder;
  Vec n = shifted - kRounder;
  Vec r = bounded - n * kLn2High - n * kLn2Low;
  Vec series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  Vec power = (Vec)(((Ints)shifted & 255) << 23);
  return x < -87 ? Vec{} : series * power;
}

template <int kSize, int... kLane>
MOE_INLINE void swap_corners(Vec& a, Vec& b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  Vec upper = __builtin_shufflevector(a, b, (kLane & kSize ? kLanes + kLane - kSize : kLane)...);
  b = __builtin_shufflevector(a, b, (kLane & kSize ? kLanes + kLane : kLane + kSize)...);
#else
  Vec upper = __builtin_shuffle(a, b, Ints{(kLane & kSize ? kLanes + kLane - kSize : kLane)...});
  b = __builtin_shuffle(a, b, Ints{(kLane & kSize ? kLanes + kLane : kLane + kSize)...});
#endif
  a = upper;
}

// Swaps the square's upper right and lower left quarters, and then does so within each quarter.
template <int kSize = kLanes / 2>
MOE_INLINE void transpose(Vec (&rows)[kLanes]) {
  MOE_UNROLL for (int row = 0; row < kLanes; ++row) {
    if (!(row & kSize)) swap_corners<kSize>(rows[row], rows[row + kSize], std::make_integer_sequence<int, kLanes>());
  }
  if constexpr (kSize > 1) transpose<kSize / 2>(rows);
}

}  // namespace moe
