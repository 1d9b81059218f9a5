// Causal attention with an online softmax (Dao et al.'s FlashAttention).
//
// Scores are held as [keys, queries]. Each lane then has its own query, so the softmax never sums across lanes,
// and the scores are already laid out as the next product wants them.
#pragma once

#include <cmath>

#include "product.h"

namespace moe {

constexpr Index kQueries = 64, kKeys = 96;  // In a block.
constexpr float kMasked = -1e30f;           // Finite, so that a block with nothing to attend to makes no NaN.

// Tokens that see none before them and that no later token sees, with one head of keys.
struct Span {
  Index first_token, length, kv_head;
  Index cached = 0;  // The first so many have keys, and no rows in the queries' arrays.
};

// Arrays have a row per token, over all sequences, with the heads side by side.
struct Attention {
  View query, key, value;
  const bool* real;      // False at padding.
  const int32_t* reach;  // How many tokens back each may look.
  Index seq, heads, kv_heads;

  Index dim() const { return query.columns / heads; }
  Index share() const { return heads / kv_heads; }
  float scale() const { return 1 / std::sqrt(float(dim())); }

  template <typename Tokens>
  Tokens keys_of(Tokens all, Span span) const {
    return all.block(span.first_token, span.kv_head * dim(), span.length, dim());
  }

  // Cuts at each sequence, and at documents once a span fills a block.
  void for_each_span(const Team& all, const std::function<void(Span, const Team&)>& job) const {
    std::vector<Span> spans;
    std::vector<Index> costs;
    for (Index first = 0, end = 1; end <= query.rows; ++end) {
      Index length = end - first;
      if (end % seq && (reach[end] > 0 || length < kQueries)) continue;
      for (Index kv_head = 0; kv_head < kv_heads; ++kv_head) {
        spans.push_back({first, length, kv_head});
        costs.push_back(length * std::min(length, std::max<Index>(reach[end - 1], kQueries)));
      }
      first = end;
    }
    all.share(costs, [&](Index index, const Team& team) { job(spans[index], team); });
  }
};

// Up to kQueries queries of one head. Positions count from the start of the span.
struct QueryBlock {
  const Attention& attention;
  Span span;
  Index head, first, count, lanes, first_key;
  int32_t positions[kQueries], first_keys[kQueries];

  static Index count_in(const Attention& attention, Span span) {
    return attention.share() * ceil_div(span.length - span.cached, kQueries);
  }

  // The last queries come first, since they have the most to do.
  QueryBlock(const Attention& attention, Span span, Index index) : attention(attention), span(span) {
    head = span.kv_head * attention.share() + index % attention.share();
    first = span.cached + (ceil_div(span.length - span.cached, kQueries) - 1 - index / attention.share()) * kQueries;
    count = std::min(kQueries, span.length - first);
    lanes = round_up(count, kLanes);
    for (Index i = 0; i < kQueries; ++i) {
      Index position = first + std::min(i, count - 1);  // Spare lanes repeat the last.
      positions[i] = position;
      first_keys[i] = position - std::clamp<Index>(attention.reach[row_of(position)], 0, position);
    }
    first_key = *std::min_element(first_keys, first_keys + kQueries);
  }

  Index row_of(Index position) const { return span.first_token + position - span.cached; }

  template <typename Tokens>
  Tokens part_of(Tokens all) const {
    Index width = all.columns / attention.heads;
    return all.block(row_of(first), head * width, count, width);
  }

  // Calls `visit(first, count)` for the keys within [from, to) that these queries can see, on a fixed grid.
  template <typename Visit>
  void for_each_key_block(Index from, Index to, Visit visit) const {
    to = std::min(to, first + count);
    for (Index key = std::max(from, first_key), end; key < to; key = end) {
      end = std::min(to, round_up(key + 1, kKeys));
      visit(key, end - key);
    }
  }

  // How many of the `count` keys from `from` on come no later than a vector's last query. The rest weigh nothing.
  Index keys_before(Index lane, Index from, Index count) const {
    return std::clamp<Index>(positions[lane + kLanes - 1] + 1 - from, 0, count);
  }

  // A token always sees itself, so that padding has something to attend to.
  MOE_INLINE Vec masked(Vec scores, int32_t key, Index lane) const {
    Ints position = load<Ints>(positions + lane);
    Ints earliest = attention.real[span.first_token + key] ? load<Ints>(first_keys + lane) : position;
    Ints is_visible = (earliest <= key) & (key <= position);
    return is_visible ? scores : splat(kMasked);
  }
};

// Widened over the zeros that fill its last vector.
inline Matrix whole_vectors(Matrix scratch) {
  return {scratch.data, scratch.rows, round_up(scratch.columns, kLanes), scratch.row_step};
}

inline void attend(const QueryBlock& block, Matrix keys, Matrix values, Matrix out, Matrix log_total) {
  const float scale = block.attention.scale();
  Scratch queries(block.part_of(block.attention.query).T()), mixed(keys.columns, block.lanes), room(kKeys, block.lanes);
  float peaks[kQueries], totals[kQueries] = {};
  std::fill_n(peaks, kQueries, kMasked);
  mixed.clear();
  block.for_each_key_block(0, keys.rows, [&](Index first, Index count) {
    const Matrix scores = room.slice(0, count);
    multiply_in_cache(scores, keys.slice(first, count), queries, Write::kSet);
    for (Index lane = 0; lane < block.lanes; lane += kLanes) {
      Vec old_peak = load(peaks + lane), peak = old_peak;
      const Index seen = block.keys_before(lane, first, count);
      for (Index key = seen; key < count; ++key) store(scores[key] + lane, Vec{});
      for (Index key = 0; key < seen; ++key) {
        Vec score = block.masked(scale * load(scores[key] + lane), first + key, lane);
        store(scores[key] + lane, score);
        peak = at_least(score, peak);
      }
      Vec fade = exp(old_peak - peak), total = {};
      for (Index key = 0; key < seen; ++key) {
        Vec weight = exp(load(scores[key] + lane) - peak);
        store(scores[key] + lane, weight);
        total += weight;
      }
      for (Index i = 0; i < mixed.rows; ++i) store(mixed[i] + lane, fade * load(mixed[i] + lane));
      store(totals + lane, fade * load(totals + lane) + total);
      store(peaks + lane, peak);
    }
    multiply_in_cache(mixed, values.slice(first, count).T(), scores, Write::kAdd);
  });
  for (Index lane = 0; lane < block.lanes; lane += kLanes) {
    Vec inverse = 1 / load(totals + lane);
    for (Index i = 0; i < mixed.rows; ++i) store(mixed[i] + lane, inverse * load(mixed[i] + lane));
  }
  copy(block.part_of(out), mixed.T());
  for (Index i = 0; i < block.count; ++i) *block.part_of(log_total)[i] = peaks[i] + std::log(totals[i]);
}

inline void attention_forward(const Team& all, const Attention& attention, Matrix out, Matrix log_total) {
  attention.for_each_span(all, [&](Span span, const Team& team) {
    Scratch keys(attention.keys_of(attention.key, span)), values(attention.keys_of(attention.value, span));
    team.for_each(QueryBlock::count_in(attention, span),
                  [&](Index index) { attend(QueryBlock(attention, span, index), keys, values, out, log_total); });
  });
}

struct AttentionResults {
  View out, log_total;
};

// What the backward pass over a span works on. A gradient without rows is not wanted.
struct SpanGradients {
  AttentionResults results, result_grads;
  Matrix keys, values, query_grad, key_grad, value_grad;
};

// Adds what passes between a block of queries and the keys within [from, to).
inline void pull_back(const QueryBlock& block, Index from, Index to, const SpanGradients& work) {
  if (to <= block.first_key || block.first + block.count <= from) return;
  const float scale = block.attention.scale();
  const Index dim = work.keys.columns;
  Scratch query_rows(block.part_of(block.attention.query)), queries(query_rows.T());
  Scratch grad_rows(block.part_of(work.result_grads.out)), grads(grad_rows.T());
  Scratch outs(block.part_of(work.results.out));
  Scratch log_total_rows(block.part_of(work.results.log_total)), total_grads(block.part_of(work.result_grads.log_total));
  // A baseline is the mean gradient of a query's probabilities, less that of its denominator.
  float log_totals[kQueries] = {}, baselines[kQueries] = {};
  for (Index query = 0; query < block.count; ++query) {
    Vec products = {};
    for (Index i = 0; i < dim; i += kLanes) products += load(grad_rows[query] + i) * load(outs[query] + i);
    baselines[query] = sum(products) - *total_grads[query];
    log_totals[query] = *log_total_rows[query];
  }
  Scratch query_grad(dim, block.lanes), probs_room(kKeys, block.lanes), grads_room(kKeys, block.lanes);
  query_grad.clear();
  block.for_each_key_block(from, to, [&](Index first, Index count) {
    const Matrix probs = probs_room.slice(0, count), score_grads = grads_room.slice(0, count);
    multiply_in_cache(probs, work.keys.slice(first, count), queries, Write::kSet);
    multiply_in_cache(score_grads, work.values.slice(first, count), grads, Write::kSet);
    for (Index lane = 0; lane < block.lanes; lane += kLanes) {
      Vec log_total = load(log_totals + lane), baseline = load(baselines + lane);
      const Index seen = block.keys_before(lane, first, count);
      for (Index key = seen; key < count; ++key) {
        store(probs[key] + lane, Vec{});
        store(score_grads[key] + lane, Vec{});
      }
      for (Index key = 0; key < seen; ++key) {
        Vec prob = exp(block.masked(scale * load(probs[key] + lane), first + key, lane) - log_total);
        store(probs[key] + lane, prob);
        store(score_grads[key] + lane, scale * prob * (load(score_grads[key] + lane) - baseline));
      }
    }
    if (work.query_grad.rows) {
      multiply_in_cache(query_grad, work.keys.slice(first, count).T(), score_grads, Write::kAdd);
    }
    if (work.key_grad.rows) {
      Matrix key_grad = whole_vectors(work.key_grad.slice(first, count));
      Matrix value_grad = whole_vectors(work.value_grad.slice(first, count));
      multiply_in_cache(key_grad, score_grads.block(0, 0, count, block.count), query_rows, Write::kAdd);
      multiply_in_cache(value_grad, probs.block(0, 0, count, block.count), grad_rows, Write::kAdd);
    }
  });
  if (work.query_grad.rows) copy(block.part_of(work.query_grad), query_grad.T());
}

inline void attention_backward(const Team& all, const Attention& attention, AttentionResults results,
                               AttentionResults result_grads, Matrix query_grad, Matrix key_grad, Matrix value_grad) {
  attention.for_each_span(all, [&](Span span, const Team& team) {
    Scratch keys(attention.keys_of(attention.key, span)), values(attention.keys_of(attention.value, span));
    Scratch key_total(span.length, attention.dim()), value_total(span.length, attention.dim());
    whole_vectors(key_total).clear();
    whole_vectors(value_total).clear();
    const Index blocks = QueryBlock::count_in(attention, span);
    auto visit = [&](Index index, Index from, Index to, Matrix for_queries, Matrix for_keys) {
      SpanGradients work{results, result_grads, keys, values, for_queries, for_keys, value_total};
      pull_back(QueryBlock(attention, span, index), from, to, work);
    };
    if (team.size == 1) {
      for (Index index = 0; index < blocks; ++index) visit(index, 0, span.length, query_grad, key_total);
    } else {
      // Threads must not add to the same rows. Two passes give each gradient its terms in the order of the single one.
      team.for_each(blocks, [&](Index index) { visit(index, 0, span.length, query_grad, {}); });
      team.for_each(ceil_div(span.length, kKeys), [&](Index part) {
        for (Index index = 0; index < blocks; ++index) visit(index, part * kKeys, (part + 1) * kKeys, {}, key_total);
      });
    }
    copy(attention.keys_of(key_grad, span), key_total);
    copy(attention.keys_of(value_grad, span), value_total);
  });
}

}  // namespace moe
