// Ragged products: each run of rows meets its own matrix.
#pragma once

#include "product.h"

namespace moe {

// Runs of rows. Whatever sizes are given, they end within the rows.
struct Groups {
  std::vector<Index> starts, sizes;
  Index live_rows = 0;

  Groups(const int32_t* given_sizes, Index count, Index rows) {
    for (Index group = 0; group < count; ++group) {
      starts.push_back(live_rows);
      sizes.push_back(std::clamp<Index>(given_sizes[group], 0, rows - live_rows));
      live_rows += sizes.back();
    }
  }
  Index count() const { return sizes.size(); }
  template <typename Rows>
  Rows rows_of(Rows all, Index group) const {
    return all.slice(starts[group], sizes[group]);
  }
};

inline void ragged_matmul(const Team& all, const Groups& groups, View lhs, View rhs, bool transpose_rhs, Matrix out) {
  all.share(groups.sizes, [&](Index group, const Team& team) {
    View weights = member(rhs, group, groups.count());
    multiply(team, groups.rows_of(out, group), groups.rows_of(lhs, group), transpose_rhs ? weights.T() : weights);
  });
  out.slice(groups.live_rows, out.rows).clear();
}

inline void ragged_outer(const Team& all, const Groups& groups, View lhs, View rhs, Matrix out) {
  all.share(groups.sizes, [&](Index group, const Team& team) {
    multiply(team, member(out, group, groups.count()), groups.rows_of(lhs, group).T(), groups.rows_of(rhs, group));
  });
}

}  // namespace moe
