// The step of Adam or RMSProp, on some of a network's weights.
#pragma once

#include <cmath>

#include "product.h"

// In the order of `optimizers.py`, which has the equations.
struct Rule {
  float max_norm, mean_share, square_share, gain, square_gain, inner_eps, eps;

  // It writes each change over its gradient. `mean` is null for RMSProp.
  void step(Index count, float norm, float* gradient, float* mean, float* square) const {
    const Rule r = *this;  // which no store can then change
    const float scale = norm < max_norm ? 1.f : max_norm / norm;
    for (Index i = 0; i < count; ++i) {
      float g = scale * gradient[i];
      const float v = square[i] = (1.f - r.square_share) * square[i] + r.square_share * g * g;
      if (mean) g = mean[i] = (1.f - r.mean_share) * mean[i] + r.mean_share * g;
      gradient[i] = r.gain * g / (std::sqrt(r.square_gain * v + r.inner_eps) + r.eps);
    }
  }
};

inline float sum_of_squares(Index count, const float* x) {
  Floats sums = {};
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) sums += at(x + i) * at(x + i);
  for (; i < count; ++i) sums[0] += x[i] * x[i];
  for (int lane = 1; lane < kLanes; ++lane) sums[0] += sums[lane];
  return sums[0];
}
