// What XLA calls. Python has checked the shapes, and passes the arrays in the order in which they are taken here.
#include <sys/mman.h>

#include "attention.h"
#include "cached_attention.h"
#include "cross_entropy.h"
#include "experts.h"
#include "norm.h"
#include "selection.h"
#include "xla/ffi/api/ffi.h"

namespace moe {
namespace {

namespace ffi = xla::ffi;

// XLA allocates anew at each call, and faulting a large array in by small pages can take as long as computing it.
void ask_for_huge_pages([[maybe_unused]] ffi::AnyBuffer array) {
#ifdef MADV_HUGEPAGE
  constexpr Index kHugePage = 2 << 20;
  Index start = reinterpret_cast<Index>(array.untyped_data());
  Index first = round_up(start, kHugePage), end = (start + array.size_bytes()) / kHugePage * kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// Hands out a call's inputs in turn, and its outputs. Take them in statements or braces, which keep their order.
class Call {
 public:
  Call(ffi::RemainingArgs inputs, ffi::RemainingRets outputs) : inputs_(inputs), outputs_(outputs) {}

  ffi::AnyBuffer buffer() { return inputs_.get<ffi::AnyBuffer>(next_input_++).value(); }
  template <typename T>
  const T* numbers() {
    return static_cast<const T*>(buffer().untyped_data());
  }
  View input() {
    ffi::AnyBuffer array = buffer();
    Matrix shape = as_matrix(array);
    Type type = array.element_type() == ffi::BF16  ? Type::kBFloat16
                : array.element_type() == ffi::F16 ? Type::kFloat16
                                                   : Type::kFloat32;
    return {shape.data, type, shape.rows, shape.columns, shape.row_step, 1};
  }
  Matrix floats() { return as_matrix(buffer()); }
  Matrix output() {
    ffi::AnyBuffer array = *outputs_.get<ffi::AnyBuffer>(next_output_++).value();
    ask_for_huge_pages(array);
    return as_matrix(array);
  }
  int32_t* indices() { return reinterpret_cast<int32_t*>(output().data); }
  Groups groups(Index rows) {
    ffi::AnyBuffer sizes = buffer();
    return Groups(sizes.typed_data<int32_t>(), sizes.element_count(), rows);
  }

 private:
  // All axes but the last become rows.
  static Matrix as_matrix(ffi::AnyBuffer array) {
    Index columns = array.dimensions().back();
    Index rows = columns ? array.element_count() / columns : 0;
    return {static_cast<float*>(array.untyped_data()), rows, columns, columns};
  }

  ffi::RemainingArgs inputs_;
  ffi::RemainingRets outputs_;
  size_t next_input_ = 0, next_output_ = 0;
};

using Options = ffi::Span<const float>;

void run_matmul(const Team& team, Call call, Options options) {
  View lhs = call.input(), rhs = call.input();
  Groups groups = call.groups(lhs.rows);
  ragged_matmul(team, groups, lhs, rhs, /*transpose_rhs=*/options[0], call.output());
}

void run_outer(const Team& team, Call call, Options) {
  View lhs = call.input(), rhs = call.input();
  Groups groups = call.groups(lhs.rows);
  ragged_outer(team, groups, lhs, rhs, call.output());
}

template <typename Part>
Network<Part> take_network(Call& call, Part (Call::*take)()) {
  auto linear = [&] { return Linear<Part>{(call.*take)(), (call.*take)()}; };
  return {linear(), linear(), linear()};
}

Plan take_plan(Call& call, Matrix gates) {
  ffi::AnyBuffer slots = call.buffer();
  return {call.groups(slots.element_count()), slots.typed_data<int32_t>(), gates.rows, gates.columns};
}

Activation as_activation(Options options) { return {Activation::Kind(int(options[0])), options[1], options[2]}; }

void run_experts_forward(const Team& team, Call call, Options options) {
  Network<View> networks = take_network(call, &Call::input);
  View x = call.input();
  Matrix gates = call.floats();
  Plan plan = take_plan(call, gates);
  Matrix y = call.output();
  Projections<Matrix> saved{call.output(), call.output()};
  experts_forward(team, plan, as_activation(options), networks, x, gates.data, saved, call.output(), y);
}

void run_experts_backward(const Team& team, Call call, Options options) {
  Network<View> networks = take_network(call, &Call::input);
  View x = call.input();
  Matrix gates = call.floats();
  Plan plan = take_plan(call, gates);
  Projections<Matrix> saved{call.floats(), call.floats()};
  View y_grad = call.input();
  Network<Matrix> grads = take_network(call, &Call::output);
  Matrix x_grad = call.output(), gates_grad = call.output(), rows_grad = call.output();
  experts_backward(team, plan, as_activation(options), networks, x, gates.data, saved, y_grad, grads, rows_grad, x_grad,
                   gates_grad);
}

Attention take_attention(Call& call, Options options) {
  View query = call.input(), key = call.input(), value = call.input();
  const bool* real = call.numbers<bool>();
  ffi::AnyBuffer reach = call.buffer();
  Index seq = reach.dimensions().back(), heads = options[0], kv_heads = options[1];
  return {query, key, value, real, reach.typed_data<int32_t>(), seq, heads, kv_heads};
}

void run_attention_forward(const Team& team, Call call, Options options) {
  Matrix out = call.output(), log_total = call.output();
  attention_forward(team, take_attention(call, options), out, log_total);
}

void run_attention_backward(const Team& team, Call call, Options options) {
  Attention attention = take_attention(call, options);
  AttentionResults results{call.input(), call.input()}, result_grads{call.input(), call.input()};
  Matrix query_grad = call.output(), key_grad = call.output(), value_grad = call.output();
  attention_backward(team, attention, results, result_grads, query_grad, key_grad, value_grad);
}

void run_cached_attention(const Team& team, Call call, Options options) {
  Attention attention = take_attention(call, options);
  auto join = [](View& heads, Index count) {
    heads = {heads.data, heads.type, heads.rows / count, heads.columns * count, heads.columns * count, 1};
  };
  join(attention.query, attention.heads);
  join(attention.key, attention.kv_heads);
  join(attention.value, attention.kv_heads);
  Index cached = *call.numbers<int32_t>();
  Matrix out = call.output(), log_total = call.output();
  cached_attention(team, attention, cached, out, log_total);
}

void run_cross_entropy_forward(const Team& team, Call call, Options) {
  View head = call.input(), hidden = call.input();
  const int32_t* targets = call.numbers<int32_t>();
  Matrix terms = call.output(), powers = call.output(), totals = call.output();
  cross_entropy_forward(team, head, hidden, targets, terms, powers, totals);
}

void run_cross_entropy_backward(const Team& team, Call call, Options) {
  View head = call.input(), hidden = call.input();
  const int32_t* targets = call.numbers<int32_t>();
  Matrix powers = call.floats(), totals = call.floats(), terms_grad = call.floats();
  Matrix head_grads = call.output(), hidden_grad = call.output();
  cross_entropy_backward(team, head, hidden, targets, powers, totals, terms_grad, head_grads, hidden_grad);
}

void run_norm_forward(const Team& team, Call call, Options options) {
  Matrix x = call.floats(), scale = call.floats();
  norm_forward(team, x, scale.data, options[0], call.output());
}

void run_norm_backward(const Team& team, Call call, Options options) {
  Matrix x = call.floats(), scale = call.floats(), y_grad = call.floats();
  Matrix x_grad = call.output(), scale_grad = call.output();
  norm_backward(team, x, scale.data, options[0], y_grad, x_grad, scale_grad);
}

void run_top_k(const Team& team, Call call, Options options) { top_k(team, call.input(), options[0], call.indices()); }

void run_sort(const Team&, Call call, Options) {
  ffi::AnyBuffer keys = call.buffer();
  int32_t* order = call.indices();
  Matrix starts = call.output();
  counting_sort(keys.typed_data<int32_t>(), keys.element_count(), starts.columns, order,
                reinterpret_cast<int32_t*>(starts.data));
}

constexpr std::pair<std::string_view, decltype(&run_matmul)> kKernels[] = {
    {"matmul", run_matmul},
    {"outer", run_outer},
    {"experts_forward", run_experts_forward},
    {"experts_backward", run_experts_backward},
    {"attention_forward", run_attention_forward},
    {"attention_backward", run_attention_backward},
    {"cached_attention", run_cached_attention},
    {"cross_entropy_forward", run_cross_entropy_forward},
    {"cross_entropy_backward", run_cross_entropy_backward},
    {"norm_forward", run_norm_forward},
    {"norm_backward", run_norm_backward},
    {"top_k", run_top_k},
    {"sort", run_sort},
};

ffi::Error run(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets outputs, std::string_view kernel,
               Options options) {
  auto schedule = [&](std::function<void()> work) { pool.Schedule(std::move(work)); };
  Team team{std::max<Index>(1, pool.num_threads()), schedule};
  try {
    for (auto [name, function] : kKernels) {
      if (name != kernel) continue;
      function(team, Call(inputs, outputs), options);
      return ffi::Error::Success();
    }
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "Out of memory for a native kernel's scratch space.");
  }
  return ffi::Error::InvalidArgument("There is no such native kernel.");
}

}  // namespace
}  // namespace moe

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_run, moe::run,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<moe::Options>("options"));

// The most scratch space that was in use at once, since this was last asked.
extern "C" int64_t moe_peak_scratch_bytes() { return moe::peak_scratch_bytes.exchange(0); }
