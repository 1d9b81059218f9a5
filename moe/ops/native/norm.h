// RMSNorm. Each way takes one pass over the rows, where XLA takes three and five.
#pragma once

#include <cmath>

#include "matrix.h"
#include "team.h"

namespace moe {

MOE_INLINE float inverse_root_mean_square(const float* x, Index width, float epsilon) {
  Vec squares = {};
  for (Index i = 0; i < width; i += kLanes) squares += load(x + i, width - i) * load(x + i, width - i);
  return 1 / std::sqrt(sum(squares) / width + epsilon);
}

inline void norm_forward(const Team& team, Matrix x, const float* scale, float epsilon, Matrix y) {
  team.for_each_row(x.rows, [=](Index row) {
    const float factor = inverse_root_mean_square(x[row], x.columns, epsilon);
    for (Index i = 0, left = x.columns; left > 0; i += kLanes, left -= kLanes) {
      store(y[row] + i, load(x[row] + i, left) * (factor * load(scale + i, left)), left);
    }
  });
}

inline void norm_backward(const Team& team, Matrix x, const float* scale, float epsilon, Matrix y_grad, Matrix x_grad,
                          Matrix scale_grad) {
  constexpr Index kRows = 256;
  Scratch terms(ceil_div(x.rows, kRows), x.columns);
  terms.clear();
  team.for_each(terms.rows, [=, terms = Matrix(terms)](Index part) {
    for (Index row = part * kRows; row < std::min(x.rows, (part + 1) * kRows); ++row) {
      const float factor = inverse_root_mean_square(x[row], x.columns, epsilon);
      Vec along = {};
      for (Index i = 0, left = x.columns; left > 0; i += kLanes, left -= kLanes) {
        Vec term = load(y_grad[row] + i, left) * (factor * load(x[row] + i, left));
        along += term * load(scale + i, left);
        store(terms[part] + i, load(terms[part] + i, left) + term, left);
      }
      const float shrink = factor * sum(along) / x.columns;
      for (Index i = 0, left = x.columns; left > 0; i += kLanes, left -= kLanes) {
        Vec direct = load(y_grad[row] + i, left) * load(scale + i, left);
        store(x_grad[row] + i, factor * (direct - shrink * load(x[row] + i, left)), left);
      }
    }
  });
  scale_grad.clear();
  for (Index part = 0; part < terms.rows; ++part) {
    for (Index i = 0; i < x.columns; ++i) scale_grad.data[i] += terms[part][i];
  }
}

}  // namespace moe
