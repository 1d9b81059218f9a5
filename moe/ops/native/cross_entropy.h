// Cross-entropy from hidden states. The logits pass through memory once each way, as exponentials.
#pragma once

#include <cmath>

#include "product.h"

namespace moe {

constexpr Index kLogitsAtOnce = 1 << 16;  // For each thread, so that they stay in its cache between the steps.

// Turns a token's logits into exponentials, over that of the largest. Returns the largest, and the sum.
MOE_INLINE std::pair<float, float> exponentiate(float* logits, Index count) {
  const Index whole = count / kLanes * kLanes;
  Vec peaks = splat(logits[0]), totals = {};
  for (Index i = 0; i < whole; i += kLanes) peaks = at_least(peaks, load(logits + i));
  float peak = peaks[0];
  for (int lane = 1; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);
  for (Index i = whole; i < count; ++i) peak = std::max(peak, logits[i]);
  for (Index i = 0; i < whole; i += kLanes) {
    Vec powers = exp(load(logits + i) - peak);
    store(logits + i, powers);
    totals += powers;
  }
  float total = sum(totals);
  for (Index i = whole; i < count; ++i) total += logits[i] = std::exp(logits[i] - peak);
  return {peak, total};
}

// `terms` gets each token's log of the summed exponentials, and its target's logit.
inline void cross_entropy_forward(const Team& all, View head, View hidden, const int32_t* targets, Matrix terms,
                                  Matrix powers, Matrix totals) {
  const Index block = std::clamp<Index>(kLogitsAtOnce / head.columns, kBlockRows / 4, kBlockRows);
  all.share(std::vector<Index>(ceil_div(hidden.rows, block), 1), [&](Index part, const Team& team) {
    Matrix logits = powers.slice(part * block, block);
    multiply(team, logits, hidden.slice(part * block, block), head);
    team.for_each_row(logits.rows, [&](Index row) {
      Index token = part * block + row, target = targets[token];
      terms[token][1] = 0 <= target && target < logits.columns ? logits[row][target] : 0;
      auto [peak, total] = exponentiate(logits[row], logits.columns);
      terms[token][0] = peak + std::log(total);
      *totals[token] = total;
    });
  });
}

// `head_grads` is a stack, with a term of the head's gradient for each equal share of the tokens.
inline void cross_entropy_backward(const Team& all, View head, View hidden, const int32_t* targets, Matrix powers,
                                   Matrix totals, Matrix terms_grad, Matrix head_grads, Matrix hidden_grad) {
  const Index shares = head_grads.rows / head.rows, share = ceil_div(hidden.rows, shares);
  all.share(std::vector<Index>(shares, 1), [&](Index part, const Team& team) {
    Matrix head_grad = member(head_grads, part, shares);
    const Index begin = std::min(hidden.rows, part * share), end = std::min(hidden.rows, begin + share);
    if (begin == end) head_grad.clear();
    for (Index first = begin; first < end; first += kBlockRows) {
      const Index rows = std::min(kBlockRows, end - first);
      Scratch inputs(hidden.slice(first, rows));
      for (Index id = 0, width = team.size * kDepth; id < head.columns; id += width) {
        Scratch grads(rows, std::min(width, head.columns - id));
        team.for_each_row(rows, [&](Index row) {
          const Index token = first + row, target = targets[token] - id;
          const float factor = terms_grad[token][0] / *totals[token], *from = powers[token] + id;
          float* to = grads[row];
          for (Index i = 0, left = grads.columns; left > 0; i += kLanes, left -= kLanes) {
            store(to + i, factor * load(from + i, left));
          }
          if (0 <= target && target < grads.columns) to[target] += terms_grad[token][1];
        });
        Write of_head = first == begin ? Write::kSet : Write::kAdd, of_hidden = id == 0 ? Write::kSet : Write::kAdd;
        multiply(team, head_grad.block(0, id, head.rows, width), inputs.T(), grads, of_head);
        multiply(team, hidden_grad.slice(first, rows), grads, head.block(0, id, head.rows, width).T(), of_hidden);
      }
    }
  });
}

}  // namespace moe
