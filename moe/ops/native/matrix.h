// Views of XLA's buffers, scratch space, and the copies between them, which also widen half precision.
#pragma once

#include <atomic>
#include <new>

#include "simd.h"

namespace moe {

constexpr Index kLine = 16;  // Floats in a cache line.

enum class Type { kFloat32, kBFloat16, kFloat16 };

// A matrix to read. One of its two steps, which count elements, is 1.
struct View {
  const void* data;
  Type type;
  Index rows, columns, row_step, column_step;

  Index element_bytes() const { return type == Type::kFloat32 ? 4 : 2; }
  const char* at(Index row, Index column) const {
    return static_cast<const char*>(data) + (row * row_step + column * column_step) * element_bytes();
  }
  // Whether the micro-kernel can read it where it lies, as fast as a packed copy.
  bool is_like_scratch() const {
    return type == Type::kFloat32 && column_step == 1 && columns % kLanes == 0 && row_step % (2 * kLine) == kLine;
  }
  View T() const { return {data, type, columns, rows, column_step, row_step}; }
  // Cut off at the edges.
  View block(Index row, Index column, Index height, Index width) const {
    height = std::min(height, rows - row);
    width = std::min(width, columns - column);
    return {at(row, column), type, height, width, row_step, column_step};
  }
  View slice(Index row, Index height) const { return block(row, 0, height, columns); }
};

// A matrix of float32 to write.
struct Matrix {
  float* data;
  Index rows, columns, row_step;

  float* operator[](Index row) const { return data + row * row_step; }
  operator View() const { return {data, Type::kFloat32, rows, columns, row_step, 1}; }
  View T() const { return View(*this).T(); }
  Matrix block(Index row, Index column, Index height, Index width) const {
    return {(*this)[row] + column, std::min(height, rows - row), std::min(width, columns - column), row_step};
  }
  Matrix slice(Index row, Index height) const { return block(row, 0, height, columns); }
  void clear() const {
    for (Index row = 0; row < rows; ++row) std::fill_n((*this)[row], columns, 0.f);
  }
};

// The matrix of `group`, in a stack of `groups` equal ones.
template <typename Stack>
Stack member(Stack stack, Index group, Index groups) {
  return stack.slice(group * (stack.rows / groups), stack.rows / groups);
}

// XLA's account of memory leaves scratch space out, so the benchmark asks for it.
inline std::atomic<Index> scratch_bytes, peak_scratch_bytes;

// A matrix that owns its memory. Rows are an odd number of cache lines apart, so that they spread over a cache's sets.
class Scratch : public Matrix {
 public:
  Scratch(Index rows, Index columns) : Matrix{nullptr, rows, columns, round_up(columns, kLine) | kLine} {
    data = static_cast<float*>(operator new(bytes(), kAlignment));
    Index now = scratch_bytes += bytes(), peak = peak_scratch_bytes;
    while (now > peak && !peak_scratch_bytes.compare_exchange_weak(peak, now)) continue;
  }
  explicit Scratch(View from);
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    scratch_bytes -= bytes();
    operator delete(data, kAlignment);
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  Index bytes() const { return rows * row_step * sizeof(float); }
};

MOE_INLINE Vec widen_float16(Ints bits) {
  Ints magnitude = bits & 0x7fff;
  Ints normal = (magnitude << 13) + ((127 - 15) << 23);
  Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
  Ints finite = magnitude < 0x400 ? subnormal : normal;
  Ints wide = magnitude < 0x7c00 ? finite : normal | 0x7f800000;
  return (Vec)(wide | (bits & 0x8000) << 16);
}

// Up to `count` neighbouring elements.
template <Type kType>
MOE_INLINE Vec read(const char* from, Index count = kLanes) {
  if (kType == Type::kFloat32) return load(reinterpret_cast<const float*>(from), count);
  Ints bits = __builtin_convertvector(load<Shorts>(reinterpret_cast<const uint16_t*>(from), count), Ints);
  return kType == Type::kBFloat16 ? (Vec)(bits << 16) : widen_float16(bits);
}

template <Type kType>
MOE_INLINE void copy_rows(Matrix to, View from) {
  from.type = kType;  // As it is, but now the compiler knows.
  from.column_step = 1;
  for (Index row = 0; row < to.rows; ++row) {
    Index column = 0;
    for (; column + kLanes <= from.columns; column += kLanes)
      store(to[row] + column, read<kType>(from.at(row, column)));
    if (column == from.columns) continue;
    store(to[row] + column, read<kType>(from.at(row, column), from.columns - column), to.columns - column);
  }
}

template <Type kType>
MOE_INLINE void copy_transposed(Matrix to, View from) {
  from.type = kType;
  for (Index column = 0; column < to.columns; column += kLanes) {
    for (Index row = 0; row < to.rows; row += kLanes) {
      View part = from.block(row, column, kLanes, kLanes);
      if (part.rows == kLanes && part.columns == kLanes) {
        Vec square[kLanes];
        MOE_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = read<kType>(part.at(0, i));
        transpose(square);
        MOE_UNROLL for (int i = 0; i < kLanes; ++i) store(to[row + i] + column, square[i]);
      } else {
        Vec square[kLanes];
        MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
          square[i] = i < part.columns ? read<kType>(part.at(0, i), part.rows) : Vec{};
        }
        transpose(square);
        MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (i < part.rows) store(to[row + i] + column, square[i], to.columns - column);
        }
      }
    }
  }
}

template <Type kType>
void copy_of(Matrix to, View from) {
  from.column_step == 1 ? copy_rows<kType>(to, from) : copy_transposed<kType>(to, from);
}

// Fills `to` from the corner of `from`. It may be wider, up to a whole number of vectors, and gets zeros there.
inline void copy(Matrix to, View from) {
  from = from.block(0, 0, to.rows, to.columns);
  if (from.type == Type::kFloat32) return copy_of<Type::kFloat32>(to, from);
  if (from.type == Type::kBFloat16) return copy_of<Type::kBFloat16>(to, from);
  copy_of<Type::kFloat16>(to, from);
}

// A float32 copy with zeros up to whole vectors.
inline Scratch::Scratch(View from) : Scratch(from.rows, from.columns) {
  copy({data, rows, round_up(columns, kLanes), row_step}, from);
}

}  // namespace moe
