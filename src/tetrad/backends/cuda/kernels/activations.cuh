// What a layer's first GEMM applies to its results, in FP32. tetrad/activations.py has the same formulas in PyTorch.
// A gated layer computes gate(min(a, limit)) * up(clip(b, limit)); an ungated one, gate(min(a, limit)).
#pragma once
#include "ptx.cuh"

struct Constants { float limit, alpha, beta; };

DEV float sigmoid(float a) { return fast_reciprocal(1.f + fast_exp2(-1.44269504f * a)); }

struct identity {
  DEV static float gate(float a, Constants) { return a; }
  DEV static float up(float b, Constants) { return b; }
};

struct silu : identity {
  DEV static float gate(float a, Constants) { return a * sigmoid(a); }
};

struct gelu : identity {
  DEV static float gate(float a, Constants) { return 0.5f * a * (1.f + erff(0.707106781f * a)); }
};

struct gelu_tanh : identity {  // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel
  DEV static float gate(float a, Constants) { return a * sigmoid(a * (1.59576912f + 0.0713548163f * a * a)); }
};

struct relu2 : identity {
  DEV static float gate(float a, Constants) { return at_least(a, 0.f) * at_least(a, 0.f); }
};

struct gpt_oss_swiglu {
  DEV static float gate(float a, Constants c) { return a * sigmoid(c.alpha * a); }
  DEV static float up(float b, Constants c) { return b + c.beta; }
};

struct situ {
  DEV static float soft_clip(float v, float bound) { return bound * fast_tanh(v * fast_reciprocal(bound)); }
  DEV static float gate(float a, Constants c) { return soft_clip(a, c.alpha) * sigmoid(a); }
  DEV static float up(float b, Constants c) { return soft_clip(b, c.beta); }
};

// One feature from v[0], or from the gate v[0] and the up value v[1].
template <class Activation, bool GATED>
DEV float activate(const float* v, Constants c) {
  const float gate = Activation::gate(at_most(v[0], c.limit), c);
  return GATED ? gate * Activation::up(at_least(at_most(v[1], c.limit), -c.limit), c) : gate;
}

template <> DEV float activate<identity, false>(const float* v, Constants) { return v[0]; }
