// The fused expert network. An expert takes its rows a block at a time, from the gather to the down projection.
#pragma once

#include "activation.h"
#include "ragged_dot.h"

namespace moe {

template <typename Part>
Part columns(Part part, Index first, Index count) {
  return part.rows ? part.block(0, first, part.rows, count) : part;
}

// One of the network's three linear maps, or its gradient. A part that the network lacks has no rows.
template <typename Part>
struct Linear {
  Part kernel, bias;

  bool exists() const { return kernel.rows > 0; }
  Linear of(Index expert, Index experts) const {
    return {member(kernel, expert, experts), member(bias, expert, experts)};
  }
  Linear outputs(Index first, Index count) const {
    return {columns(kernel, first, count), columns(bias, first, count)};
  }
};

template <typename Part>
struct Network {
  Linear<Part> up, gate, down;

  Network of(Index expert, Index experts) const {
    return {up.of(expert, experts), gate.of(expert, experts), down.of(expert, experts)};
  }
  // The network is a sum over such strips of its hidden units. The down bias goes with the first.
  Network strip(Index first, Index count) const {
    Part down_kernel = down.exists() ? down.kernel.slice(first, count) : down.kernel;
    return {up.outputs(first, count), gate.outputs(first, count), {down_kernel, down.bias.slice(0, first == 0)}};
  }
};

// The projections before the activation, with a row per assignment.
template <typename Part>
struct Projections {
  Part up, gate;
};

// Which of the tokens' slots each row carries out. Whatever numbers are given, they name slots that exist.
struct Plan {
  Groups groups;
  const int32_t* slot_of_row;
  Index tokens, slots_per_token;

  Index slot(Index row) const { return std::clamp<Index>(slot_of_row[row], 0, tokens * slots_per_token - 1); }
  Index token(Index row) const { return uint32_t(slot(row)) / uint32_t(slots_per_token); }
};

inline void gather(const Team& team, const Plan& plan, Index first_row, View tokens, Matrix rows) {
  constexpr Index kAhead = 4;
  team.for_each_row(rows.rows, [&](Index row) {
    if (row + kAhead < rows.rows) prefetch(tokens.slice(plan.token(first_row + row + kAhead), 1));
    View token = tokens.slice(plan.token(first_row + row), 1);
    // Inlined, since a narrow row takes less time than a call.
    token.type == Type::kFloat32 ? copy_rows<Type::kFloat32>(rows.slice(row, 1), token) : copy(rows.slice(row, 1), token);
  });
}

// Sums each token's rows in the order of its slots, weighted by `gates` if there are any.
inline void combine(const Team& team, const Plan& plan, Matrix rows, const float* gates, Matrix tokens) {
  constexpr Index kDropped = -1, kAhead = 8;
  std::vector<int32_t> row_of_slot(plan.tokens * plan.slots_per_token + kAhead, kDropped);
  for (Index row = 0; row < plan.groups.live_rows; ++row) row_of_slot[plan.slot(row)] = row;
  team.for_each_row(plan.tokens, [&](Index token) {
    bool is_first = true;
    for (Index slot = token * plan.slots_per_token; slot < (token + 1) * plan.slots_per_token; ++slot) {
      if (Index later = row_of_slot[slot + kAhead]; later != kDropped) prefetch(rows.slice(later, 1));
      if (row_of_slot[slot] == kDropped) continue;
      float gate = gates ? gates[slot] : 1;
      float *total = tokens[token], *term = rows[row_of_slot[slot]];
      for (Index i = 0, left = tokens.columns; left > 0; i += kLanes, left -= kLanes) {
        store(total + i, (is_first ? Vec{} : load(total + i, left)) + gate * load(term + i, left), left);
      }
      is_first = false;
    }
    if (is_first) tokens.slice(token, 1).clear();
  });
}

inline void project(const Team& team, const Linear<View>& linear, View rows, Matrix out) {
  if (!linear.exists()) return;
  if (linear.bias.rows == 0) return multiply(team, out, rows, linear.kernel);
  team.for_each_row(out.rows, [&](Index row) { copy(out.slice(row, 1), linear.bias); });
  multiply(team, out, rows, linear.kernel, Write::kAdd);
}

// `saved` has no rows if no backward pass follows. `results` is room for a row per assignment.
inline void experts_forward(const Team& all, const Plan& plan, Activation activate, Network<View> networks, View x,
                            const float* gates, Projections<Matrix> saved, Matrix results, Matrix y) {
  const Groups& groups = plan.groups;
  const Index width = x.columns, units = networks.up.kernel.columns;
  const bool is_gated = networks.gate.exists(), saves = saved.up.rows > 0;
  all.share(groups.sizes, [&](Index expert, const Team& team) {
    Network<View> network = networks.of(expert, groups.count());
    Index end = groups.starts[expert] + groups.sizes[expert], block = team.size * kBlockRows;
    for (Index first = groups.starts[expert]; first < end; first += block) {
      Index rows = std::min(block, end - first);
      Scratch input(rows, width), hidden(rows, units), spare(saves ? 0 : rows, units);
      Matrix up = saves ? saved.up.slice(first, rows) : hidden;
      Matrix gate = saves && is_gated ? saved.gate.slice(first, rows) : spare;
      gather(team, plan, first, x, input);
      project(team, network.up, input, up);
      project(team, network.gate, input, gate);
      team.for_each_row(rows, [=, hidden = Matrix(hidden)](Index row) {
        for (Index i = 0, left = units; left > 0; i += kLanes, left -= kLanes) {
          Vec gate_part = is_gated ? load(gate[row] + i, left) : Vec{};
          store(hidden[row] + i, activate(load(up[row] + i, left), gate_part).value);
        }
      });
      project(team, network.down, hidden, results.slice(first, rows));
    }
  });
  combine(all, plan, results, gates, y);
  // Nothing reads the dead rows, but jax.debug_nans would look at them.
  for (Matrix part : {saved.up, saved.gate}) part.slice(std::min(part.rows, groups.live_rows), part.rows).clear();
}

// Rows of one expert, in the backward pass.
struct Block {
  Matrix input, out_grad;
  Matrix gates, ones;  // Columns, whose products with a gradient are those of the biases.
  Matrix input_grad, gates_grad;
  Write weight_write;  // An expert's first block sets the weights' gradients, and later ones add to them.
};

// From the gradient of the ungated hidden units in `up_grad`, all that is element by element.
// A gate's gradient is the hidden units times their gradient, so the experts' output is not needed again.
MOE_INLINE float activate_backward(Activation activate, Index units, float gate_weight, Projections<const float*> saved,
                                   float* hidden, Projections<float*> grads) {
  Vec gate_weight_grad = {};
  for (Index i = 0, left = units; left > 0; i += kLanes, left -= kLanes) {
    Activation::Result unit = activate(load(saved.up + i, left), load(saved.gate + i, left));
    Vec unit_grad = load(grads.up + i, left);
    gate_weight_grad += unit_grad * unit.value;
    store(hidden + i, gate_weight * unit.value);
    store(grads.up + i, gate_weight * unit_grad * unit.up_slope);
    store(grads.gate + i, gate_weight * unit_grad * unit.gate_slope);
  }
  return sum(gate_weight_grad);
}

inline void strip_backward(const Team& team, Activation activate, const Network<View>& network,
                           Projections<Matrix> saved, const Block& block, const Network<Matrix>& grad,
                           Write input_write) {
  const Index rows = block.input.rows, units = network.up.kernel.columns;
  Scratch hidden(rows, units), up_grad(rows, units), gate_grad(rows, units);
  multiply(team, up_grad, block.out_grad, network.down.kernel.T());
  team.for_each_row(rows, [&](Index row) {
    Projections<const float*> projections{saved.up[row], saved.gate[row]};
    Projections<float*> grads{up_grad[row], gate_grad[row]};
    *block.gates_grad[row] += activate_backward(activate, units, *block.gates[row], projections, hidden[row], grads);
  });
  multiply(team, grad.down.kernel, hidden.T(), block.out_grad, block.weight_write);
  multiply(team, grad.down.bias, block.gates.T(), block.out_grad, block.weight_write);
  auto inner_backward = [&](const Linear<View>& linear, const Linear<Matrix>& linear_grad, View out_grad, Write write) {
    multiply(team, linear_grad.kernel, block.input.T(), out_grad, block.weight_write);
    multiply(team, linear_grad.bias, block.ones.T(), out_grad, block.weight_write);
    multiply(team, block.input_grad, out_grad, linear.kernel.T(), write);
  };
  inner_backward(network.up, grad.up, up_grad, input_write);
  if (network.gate.exists()) inner_backward(network.gate, grad.gate, gate_grad, Write::kAdd);
}

// Without a gate, `saved.gate` repeats `saved.up`. `rows_grad` is room for a row per assignment.
inline void experts_backward(const Team& all, const Plan& plan, Activation activate, Network<View> networks, View x,
                             const float* gates, Projections<Matrix> saved, View y_grad, Network<Matrix> grads,
                             Matrix rows_grad, Matrix x_grad, Matrix gates_grad) {
  const Groups& groups = plan.groups;
  gates_grad.clear();
  all.share(groups.sizes, [&](Index expert, const Team& team) {
    Network<View> network = networks.of(expert, groups.count());
    Network<Matrix> grad = grads.of(expert, groups.count());
    Index first = groups.starts[expert], end = first + groups.sizes[expert];
    Write write = Write::kSet;
    do {  // Also for an expert without rows, whose gradients must be set to zero.
      Index rows = std::min(team.size * kBlockRows, end - first);
      Scratch input(rows, x.columns), out_grad(rows, x.columns);
      Scratch row_gates(rows, 1), ones(rows, 1), row_gates_grad(rows, 1);
      gather(team, plan, first, x, input);
      gather(team, plan, first, y_grad, out_grad);
      for (Index row = 0; row < rows; ++row) {
        *row_gates[row] = gates[plan.slot(first + row)];
        *ones[row] = 1;
        *row_gates_grad[row] = 0;
      }
      if (network.down.bias.rows) multiply(team, row_gates_grad, out_grad, network.down.bias.T());
      Block block{input, out_grad, row_gates, ones, rows_grad.slice(first, rows), row_gates_grad, write};
      for (Index unit = 0; unit < saved.up.columns; unit += kDepth) {
        Matrix up = saved.up.block(first, unit, rows, kDepth), gate = saved.gate.block(first, unit, rows, kDepth);
        Write input_write = unit == 0 ? Write::kSet : Write::kAdd;
        strip_backward(team, activate, network.strip(unit, kDepth), {up, gate}, block, grad.strip(unit, kDepth),
                       input_write);
      }
      for (Index row = 0; row < rows; ++row) gates_grad.data[plan.slot(first + row)] = *row_gates_grad[row];
      first += rows;
      write = Write::kAdd;
    } while (first < end);
  });
  combine(all, plan, rows_grad, nullptr, x_grad);
}

}  // namespace moe
