// The activations of moe/ops/activations.py, with their derivatives.
#pragma once

#include "simd.h"

namespace moe {

struct Curve {
  Vec value, slope;
};

// x * sigmoid(alpha * x)
MOE_INLINE Curve swish(Vec x, float alpha) {
  Vec sigmoid = 1 / (1 + exp(-alpha * x));
  return {x * sigmoid, sigmoid * (1 + alpha * x * (1 - sigmoid))};
}

// The normal distribution's tail is Abramowitz and Stegun's formula 26.2.17, which is within 7.5e-8.
MOE_INLINE Curve gelu(Vec x) {
  Vec density = 0.39894228f * exp(-0.5f * x * x);
  Vec t = 1 / (1 + 0.2316419f * (x < 0 ? -x : x));
  Vec series = {};
  for (float term : {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) {
    series = (series + term) * t;
  }
  Vec below = x < 0 ? density * series : 1 - density * series;
  return {x * below, below + x * density};
}

struct Activation {
  enum Kind { kSwiglu, kClampedSwiglu, kGeglu, kGelu, kRelu, kRelu2 };  // As in moe/ops/fused/native.py.
  struct Result {
    Vec value, up_slope, gate_slope;
  };
  Kind kind;
  float limit, alpha;

  MOE_INLINE Result operator()(Vec up, Vec gate) const {
    if (kind == kRelu) return {at_least(up, Vec{}), up > 0 ? splat(1) : Vec{}, Vec{}};
    if (kind == kRelu2) {
      Vec positive = at_least(up, Vec{});
      return {positive * positive, 2 * positive, Vec{}};
    }
    if (kind == kGelu) {
      Curve curve = gelu(up);
      return {curve.value, curve.slope, Vec{}};
    }
    if (kind == kClampedSwiglu) {
      Curve curve = swish(at_most(gate, splat(limit)), alpha);
      Vec factor = at_least(at_most(up, splat(limit)), splat(-limit)) + 1;
      Ints is_clamped = (up > limit) | (up < -limit);
      return {curve.value * factor, is_clamped ? Vec{} : curve.value, gate > limit ? Vec{} : curve.slope * factor};
    }
    Curve curve = kind == kSwiglu ? swish(gate, 1) : gelu(gate);
    return {curve.value * up, curve.value, curve.slope * up};
  }
};

}  // namespace moe
