// What a layer's first GEMM applies to its results, in FP32. specs/activations.py has the same formulas in PyTorch.
// A gated layer computes gate(min(a, limit)) * up(clip(b, limit)); an ungated one, gate(min(a, limit)).
#pragma once
#include "ptx/arithmetic.cuh"

struct ActivationConstants { float limit, alpha, beta; };

constexpr float LOG2_E = 1.44269504f, SQRT_HALF = 0.707106781f;

DEV float sigmoid(float a) { return fast_reciprocal(1.f + fast_exp2(-LOG2_E * a)); }

struct identity {
  DEV static float gate(float a, ActivationConstants) { return a; }
  DEV static float up(float b, ActivationConstants) { return b; }
};

struct silu : identity {
  DEV static float gate(float a, ActivationConstants) { return a * sigmoid(a); }
};

struct gelu : identity {
  DEV static float gate(float a, ActivationConstants) { return 0.5f * a * (1.f + erff(SQRT_HALF * a)); }
};

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel. u is sqrt(2 / pi) * (a + 0.044715 a^3).
struct gelu_tanh : identity {
  static constexpr float LINEAR = 1.59576912f, CUBIC = 0.0713548163f;
  DEV static float gate(float a, ActivationConstants) { return a * sigmoid(a * (LINEAR + CUBIC * a * a)); }
};

struct relu2 : identity {
  DEV static float gate(float a, ActivationConstants) { return at_least(a, 0.f) * at_least(a, 0.f); }
};

struct gpt_oss_swiglu {
  DEV static float gate(float a, ActivationConstants c) { return a * sigmoid(c.alpha * a); }
  DEV static float up(float b, ActivationConstants c) { return b + c.beta; }
};

struct situ {
  DEV static float soft_clip(float v, float bound) { return bound * fast_tanh(v * fast_reciprocal(bound)); }
  DEV static float gate(float a, ActivationConstants c) { return soft_clip(a, c.alpha) * sigmoid(a); }
  DEV static float up(float b, ActivationConstants c) { return soft_clip(b, c.beta); }
};

// One feature from v[0], or from the gate v[0] and the up value v[1].
template <class Activation, bool GATED>
DEV float activate(const float* v, ActivationConstants c) {
  const float gate = Activation::gate(at_most(v[0], c.limit), c);
  return GATED ? gate * Activation::up(at_least(at_most(v[1], c.limit), -c.limit), c) : gate;
}

template <> DEV float activate<identity, false>(const float* v, ActivationConstants) { return v[0]; }
