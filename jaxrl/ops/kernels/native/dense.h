// A narrow dense layer with its activation, `y = f(x weightᵀ + bias)`, and its gradients.
#pragma once

#include <algorithm>
#include <cstring>

#include "bits.h"
#include "product.h"

enum class Activation : int64_t { kNone, kTanh, kRelu };

// It lets a NaN through.
INLINED Floats clamped(Floats x, float limit) {
  const Floats most = Floats{} + limit;
  x = most < x ? most : x;
  return -most > x ? -most : x;
}

// The ratio of two quartics in x² whose greatest relative error up to 9 is least: 2e-8. Beyond that
// it passes 1, so that the result is then exactly 1.
INLINED Floats quick_tanh(Floats x) {
  x = clamped(x, 12.f);
  const Floats s = x * x;
  const Floats p = ((1.34198235e-8f * s + 2.0661264e-5f) * s + 3.49899614e-3f) * s + 0.133839801f;
  const Floats q = ((7.80472988e-7f * s + 3.29103845e-4f) * s + 2.58902069e-2f) * s + 0.46717301f;
  return clamped(x * (p * s + 1.f) / (q * s + 1.f), 1.f);
}

inline void copy(Index rows, Index columns, Matrix from, Matrix to) {
  for (Index i = 0; i < rows; ++i) std::memcpy(to[i], from[i], 4 * columns);
}

// Some rows of a layer's inputs, which are floats or booleans.
struct Inputs {
  const void* data;
  Index count;
};

// `product` needs widths that are multiples of `kWidest`, so others pass through padded copies in
// `scratch`, which has `scratch_size()` floats.
struct Dense {
  static constexpr Index kRows = 96;  // at a time, so that they stay in cache
  static constexpr Index kThin = 4;   // Up to so many outputs, each is taken by itself.

  Index inputs, outputs;
  Activation activation;
  bool takes_bits;
  Index wide_inputs = round_up(inputs, kWidest), wide_outputs = round_up(outputs, kWidest);
  // Between rows of the transposed weight. A frame's true bits come at regular steps, and with an
  // even number of cache lines their rows would crowd a few of the cache's sets.
  Index turned_step = wide_outputs | takes_bits * kWidest;

  Index scratch_size() const {
    return 2 * wide_inputs * turned_step + kRows * (wide_inputs + wide_outputs);
  }

  void forward(Inputs x, float* weight, const float* bias, float* y, float* scratch) const {
    const bool is_thin = outputs <= kThin && inputs == wide_inputs && !takes_bits;
    const Matrix turned{scratch, turned_step}, padded{turned[inputs], wide_outputs};
    if (!is_thin) {
      if (outputs < wide_outputs) std::fill(turned[0], padded[std::min(x.count, kRows)], 0.f);
      transpose(outputs, inputs, {weight, inputs}, turned);
    }
    for (Index first = 0; first < x.count; first += kRows) {
      const Index rows = std::min(kRows, x.count - first);
      const Matrix result{y + first * outputs, outputs};
      if (is_thin) {
        each_output(rows, floats(x, first), weight, bias, result);
      } else {
        const Matrix sums = outputs < wide_outputs ? padded : result;
        for (Index i = 0; i < rows; ++i) std::copy_n(bias, outputs, sums[i]);
        if (takes_bits) {
          for (Index i = 0; i < rows; ++i) bits().gather(bools(x, first + i), turned[0], sums[i]);
        } else {
          multiply<true>({rows, inputs, wide_outputs}, floats(x, first), inputs, 1, turned, sums);
        }
        if (outputs < wide_outputs) copy(rows, outputs, padded, result);
      }
      activate(rows * outputs, result[0]);
    }
  }

  // `dx` and `d_weight` may be null.
  void backward(Inputs x, float* weight, const float* y, const float* dy, float* dx,
                float* d_weight, float* d_bias, float* scratch) const {
    // Where the inputs make no whole vectors, the weight's gradient is summed as its transpose.
    const bool is_turned = takes_bits || inputs < wide_inputs;
    const Matrix dz{scratch, wide_outputs}, turned{dz[kRows], turned_step};
    const Matrix padded_dx{turned[inputs], wide_inputs}, own{weight, inputs};
    const Matrix padded_weight{padded_dx[kRows], wide_inputs};
    if (outputs < wide_outputs) std::fill(dz[0], dz[kRows], 0.f);
    if (d_weight && is_turned) std::fill(turned[0], turned[inputs], 0.f);
    if (d_weight && !is_turned) std::fill_n(d_weight, outputs * inputs, 0.f);
    if (dx && is_turned) {
      std::fill(padded_weight[0], padded_weight[outputs], 0.f);
      copy(outputs, inputs, own, padded_weight);
    }
    std::fill_n(d_bias, outputs, 0.f);

    for (Index first = 0; first < x.count; first += kRows) {
      const Index rows = std::min(kRows, x.count - first);
      pull_back(rows, y + first * outputs, dy + first * outputs, dz, d_bias);
      if (dx) {
        const Matrix result{dx + first * inputs, inputs};
        multiply<false>({rows, outputs, wide_inputs}, dz[0], wide_outputs, 1,
                        is_turned ? padded_weight : own, is_turned ? padded_dx : result);
        if (is_turned) copy(rows, inputs, padded_dx, result);
      }
      if (!d_weight) continue;
      if (takes_bits) {
        for (Index i = 0; i < rows; ++i) bits().scatter(bools(x, first + i), dz[i], turned[0]);
      } else if (is_turned) {
        multiply<true>({inputs, rows, wide_outputs}, floats(x, first), 1, inputs, dz, turned);
      } else {
        multiply<true>({outputs, rows, inputs}, dz[0], 1, wide_outputs, {floats(x, first), inputs},
                       {d_weight, inputs});
      }
    }
    if (d_weight && is_turned) transpose(inputs, outputs, turned, {d_weight, inputs});
  }

 private:
  float* floats(Inputs x, Index row) const { return (float*)x.data + row * inputs; }
  const bool* bools(Inputs x, Index row) const { return (const bool*)x.data + row * inputs; }
  Bits bits() const { return {inputs, wide_outputs, turned_step}; }

  // Entry (i, k) of the left factor is `a[i * down + k * across]`.
  template <bool kAdds>
  static void multiply(Sizes n, const float* a, Index down, Index across, Matrix b, Matrix c) {
    const Scattered left{a, Every{down}, Every{across}};
    product<kAdds>(n, left, b.data, b.step, Rows{c.data, Every{c.step}});
  }

  void each_output(Index rows, const float* x, const float* weight, const float* bias,
                   Matrix y) const {
    for (Index i = 0; i < rows; ++i) {
      for (Index o = 0; o < outputs; ++o) {
        Floats sums = {};
        for (Index k = 0; k < inputs; k += kLanes) {
          sums += at(x + i * inputs + k) * at(weight + o * inputs + k);
        }
        float total = bias[o];
        UNROLLED for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
        y[i][o] = total;
      }
    }
  }

  void activate(Index count, float* y) const {
    if (activation == Activation::kTanh) {
      const Index whole = count / kLanes * kLanes;
      _Pragma("GCC unroll 2") for (Index i = 0; i < whole; i += kLanes) {
        at(y + i) = quick_tanh(at(y + i));
      }
      for (Index i = whole; i < count; ++i) y[i] = quick_tanh(Floats{} + y[i])[0];
    } else if (activation == Activation::kRelu) {
      for (Index i = 0; i < count; ++i) y[i] = y[i] < 0.f ? 0.f : y[i];
    }
  }

  // The gradient before the activation, whose sum over rows is the bias's.
  void pull_back(Index rows, const float* y, const float* dy, Matrix dz, float* d_bias) const {
    auto with = [&, width = outputs](auto before) {
      for (Index i = 0; i < rows; ++i) {
        float *__restrict row = dz[i], *__restrict sums = d_bias;
        for (Index o = 0; o < width; ++o) {
          sums[o] += row[o] = before(y[i * width + o], dy[i * width + o]);
        }
      }
    };
    if (activation == Activation::kTanh) with([](float y, float dy) { return dy * (1.f - y * y); });
    if (activation == Activation::kRelu) with([](float y, float dy) { return y > 0.f ? dy : 0.f; });
    if (activation == Activation::kNone) with([](float, float dy) { return dy; });
  }
};
