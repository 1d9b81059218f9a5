// Attention for new tokens, whose keys and values lie in a cache. The work follows its used part.
#pragma once

#include "attention.h"
#include "cross_entropy.h"

namespace moe {

// For a lone query, which would leave all lanes of `attend` idle but one. Returns the log of the softmax's sum.
inline float attend_alone(const float* query, Matrix keys, Matrix values, float scale, float* out) {
  std::vector<float> weights(keys.rows);
  for (Index key = 0; key < keys.rows; ++key) {
    Vec products = {};
    for (Index i = 0, left = keys.columns; left > 0; i += kLanes, left -= kLanes) {
      products += load(query + i, left) * load(keys[key] + i, left);
    }
    weights[key] = scale * sum(products);
  }
  auto [peak, total] = exponentiate(weights.data(), keys.rows);
  for (Index i = 0, left = values.columns; left > 0; i += kLanes, left -= kLanes) {
    Vec mixed = {};
    for (Index key = 0; key < keys.rows; ++key) mixed += weights[key] * load(values[key] + i, left);
    store(out + i, mixed / total, left);
  }
  return peak + std::log(total);
}

inline Matrix as_floats(View view) {
  return {static_cast<float*>(const_cast<void*>(view.data)), view.rows, view.columns, view.row_step};
}

// `all.seq` counts the new tokens, which follow `cached` others in each sequence's part of the cache.
inline void cached_attention(const Team& team, const Attention& all, Index cached, Matrix out, Matrix log_total) {
  const Index batch = all.query.rows / all.seq, room = all.key.rows / batch, dim = all.dim();
  cached = std::clamp<Index>(cached, 0, room - all.seq);
  team.share(std::vector<Index>(batch * all.kv_heads, 1), [&](Index job, const Team& helpers) {
    const Index sequence = job / all.kv_heads, row = sequence * all.seq;
    const Span span{0, cached + all.seq, job % all.kv_heads, cached};
    Attention own = all;
    own.query = all.query.slice(row, all.seq);
    own.reach = all.reach + row;
    View keys = own.keys_of(member(all.key, sequence, batch), span);
    View values = own.keys_of(member(all.value, sequence, batch), span);
    if (all.seq == 1 && keys.type == Type::kFloat32) {
      const Index first = cached - std::clamp<Index>(*own.reach, 0, cached);
      Matrix seen_keys = as_floats(keys.slice(first, room)), seen_values = as_floats(values.slice(first, room));
      for (Index head = span.kv_head * all.share(); head < (span.kv_head + 1) * all.share(); ++head) {
        const float* query = as_floats(own.query).data + head * dim;
        log_total[row][head] = attend_alone(query, seen_keys, seen_values, all.scale(), out[row] + head * dim);
      }
      return;
    }
    Scratch own_keys(keys), own_values(values);
    helpers.for_each(QueryBlock::count_in(own, span), [&](Index index) {
      attend(QueryBlock(own, span, index), own_keys, own_values, out.slice(row, all.seq), log_total.slice(row, all.seq));
    });
  });
}

}  // namespace moe
