// Picking each token's experts, and sorting the picks. XLA does both with general routines, on one thread.
#pragma once

#include "matrix.h"
#include "team.h"

namespace moe {

// The places of each row's largest scores, as `lax.top_k` orders them. A lane works on a row, so nothing branches.
inline void top_k(const Team& team, View scores, Index k, int32_t* places) {
  constexpr Index kRows = 16 * kLanes;
  team.for_each(ceil_div(scores.rows, kRows), [&](Index part) {
    Scratch columns(scores.slice(part * kRows, kRows).T());
    std::vector<int32_t> keys(k * kLanes), found(k * kLanes);
    for (Index first = 0; first < columns.columns; first += kLanes) {
      for (int32_t column = 0; column < columns.rows; ++column) {
        // Integers in the order of the floats, in which NaN has a place too.
        Ints bits = (Ints)load(columns[column] + first), key = bits ^ (bits >> 31 & 0x7fffffff);
        Ints place = Ints{} + column, is_inserted = {};
        for (Index rank = 0; rank < std::min<Index>(k, column + 1); ++rank) {
          Ints old_key = load<Ints>(&keys[rank * kLanes]), old_place = load<Ints>(&found[rank * kLanes]);
          is_inserted |= rank == column ? ~Ints{} : key > old_key;
          store(&keys[rank * kLanes], is_inserted ? key : old_key);
          store(&found[rank * kLanes], is_inserted ? place : old_place);
          key = is_inserted ? old_key : key;
          place = is_inserted ? old_place : place;
        }
      }
      for (Index lane = 0; lane < std::min<Index>(kLanes, columns.columns - first); ++lane) {
        int32_t* own = places + (part * kRows + first + lane) * k;
        for (Index rank = 0; rank < k; ++rank) own[rank] = found[rank * kLanes + lane];
      }
    }
  });
}

// The stable order of `count` keys that lie below `kinds`, and where each kind starts in it.
inline void counting_sort(const int32_t* keys, Index count, Index kinds, int32_t* order, int32_t* starts) {
  auto kind = [&](Index index) { return std::clamp<Index>(keys[index], 0, kinds - 1); };
  std::vector<int32_t> next(kinds);
  for (Index index = 0; index < count; ++index) ++next[kind(index)];
  std::exclusive_scan(next.begin(), next.end(), starts, 0);
  std::copy_n(starts, kinds, next.begin());
  for (Index index = 0; index < count; ++index) order[next[kind(index)]++] = index;
}

}  // namespace moe
