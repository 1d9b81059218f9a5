// The matrix product that every kernel is made of.
//
// An element is always summed in the same order and in a tile of the same shape, however the work is divided.
#pragma once

#include <optional>

#include "matrix.h"
#include "team.h"

namespace moe {

// A tile's sums fill three quarters of the registers.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
constexpr Index kPanelWidth = kTileVectors * kLanes;
// A panel of the right factor and a block of the left one stay within the second cache level.
constexpr Index kDepth = 256, kBlockRows = 512;
static_assert(kBlockRows % kDepth == 0, "Sums over rows must be cut in the same places by a team of any size.");

enum class Write { kSet, kAdd };

// The micro-kernel. It keeps a tile of c in registers, and adds a column of a times a row of b at each step.
template <int kRows, int kVectors>
void tile_product(const Matrix& c, const View& a, const View& b, Write write) {
  MOE_UNROLL for (int i = 0; i < kRows; ++i) {
    MOE_UNROLL for (int j = 0; j < kVectors; ++j) __builtin_prefetch(c[i] + j * kLanes, 1);
  }
  Vec sums[kRows][kVectors] = {};
  const float *column = static_cast<const float*>(a.data), *row = static_cast<const float*>(b.data);
  MOE_UNROLL_4 for (Index step = 0; step < a.columns; ++step, column += a.column_step, row += b.row_step) {
    Vec right[kVectors];
    MOE_UNROLL for (int j = 0; j < kVectors; ++j) right[j] = load(row + j * kLanes);
    MOE_UNROLL for (int i = 0; i < kRows; ++i) {
      Vec left = splat(column[i * a.row_step]);
      MOE_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] += left * right[j];
    }
  }
  const Matrix tile = c;  // Or each store would make the compiler read c's fields again.
  MOE_UNROLL for (int i = 0; i < kRows; ++i) {
    MOE_UNROLL for (int j = 0; j < kVectors; ++j) {
      float* to = tile[i] + j * kLanes;
      store(to, write == Write::kAdd ? load(to) + sums[i][j] : sums[i][j]);
    }
  }
}

template <int... kShape>
MOE_INLINE auto tile_product_for(const Matrix& c, std::integer_sequence<int, kShape...>) {
  static constexpr decltype(&tile_product<1, 1>) kTable[] = {
      tile_product<kShape / kTileVectors + 1, kShape % kTileVectors + 1>...};
  return kTable[(c.rows - 1) * kTileVectors + (c.columns - 1) / kLanes];
}

// For a tile of any size up to the largest. A last vector that c has no room for goes through a spare tile.
MOE_INLINE void any_tile_product(const Matrix& c, const View& a, const View& b, Write write) {
  auto product = tile_product_for(c, std::make_integer_sequence<int, kTileRows * kTileVectors>());
  if (c.columns % kLanes == 0) return product(c, a, b, write);
  alignas(64) float room[kTileRows * kPanelWidth];
  Matrix spare{room, c.rows, round_up(c.columns, kLanes), kPanelWidth};
  if (write == Write::kAdd) copy(spare, c);
  product(spare, a, b, write);
  copy(c, spare);
}

// Asks for the `part`-th of `parts` shares of a matrix, so that it arrives from memory during other work.
MOE_INLINE void prefetch(View matrix, Index part = 0, Index parts = 1) {
  if (matrix.column_step != 1) matrix = matrix.T();
  Index bytes = matrix.columns * matrix.element_bytes();
  for (Index row = part; row < matrix.rows; row += parts) {
    for (Index byte = 0; byte < bytes; byte += 64) __builtin_prefetch(matrix.at(row, 0) + byte, 0, 2);
  }
}

// c = a b, for factors that are at hand: a in float32, and b in cache, with rows that fill whole vectors.
inline void multiply_in_cache(Matrix c, View a, View b, Write write, View needed_next = {}) {
  Index tiles = ceil_div(c.rows, kTileRows);
  for (Index column = 0; column < c.columns; column += kPanelWidth) {
    View panel = b.block(0, column, b.rows, kPanelWidth);
    for (Index tile = 0; tile < tiles; ++tile) {
      Index row = tile * kTileRows;
      if (needed_next.data) prefetch(needed_next, tile, tiles);
      any_tile_product(c.block(row, column, kTileRows, kPanelWidth), a.slice(row, kTileRows), panel, write);
    }
  }
}

inline void multiply_block(Matrix c, View a, View b, Write write) {
  alignas(64) float room[kDepth * kPanelWidth];
  const bool needs_packing = !b.is_like_scratch();
  for (Index depth = 0; depth < b.rows; depth += kDepth, write = Write::kAdd) {
    View left = a.block(0, depth, a.rows, kDepth);
    std::optional<Scratch> widened;
    if (a.type != Type::kFloat32) left = widened.emplace(left);
    if (!needs_packing) {
      multiply_in_cache(c, left, b.slice(depth, kDepth), write);
      continue;
    }
    for (Index column = 0; column < b.columns; column += kPanelWidth) {
      View right = b.block(depth, column, kDepth, kPanelWidth), next = {};
      if (column + kPanelWidth < b.columns) {
        next = b.block(depth, column + kPanelWidth, kDepth, kPanelWidth);
      } else if (depth + kDepth < b.rows) {
        next = b.block(depth + kDepth, 0, kDepth, kPanelWidth);
      }
      Matrix panel{room, right.rows, round_up(right.columns, kLanes), kPanelWidth};
      copy(panel, right);
      multiply_in_cache(c.block(0, column, c.rows, kPanelWidth), left, panel, write, next);
    }
  }
  if (write == Write::kSet) c.clear();  // A sum of no terms.
}

// c = a b, for any sizes, types and layouts.
inline void multiply(const Team& team, Matrix c, View a, View b, Write write = Write::kSet) {
  if (c.rows == 0 || c.columns == 0) return;
  Index blocks = ceil_div(c.rows, kBlockRows);
  Index wanted_strips = team.size == 1 ? 1 : ceil_div(4 * team.size, blocks);
  Index width = round_up(ceil_div(c.columns, wanted_strips), kPanelWidth);
  Index strips = ceil_div(c.columns, width);
  team.for_each(blocks * strips, [&](Index task) {
    Index row = task / strips * kBlockRows, column = task % strips * width;
    Matrix part = c.block(row, column, kBlockRows, width);
    multiply_block(part, a.slice(row, kBlockRows), b.block(0, column, b.rows, width), write);
  });
}

}  // namespace moe
