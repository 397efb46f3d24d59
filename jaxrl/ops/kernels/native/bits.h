// A dense layer on booleans, which is the sum of the rows of weights whose inputs are true.
#pragma once

#include <cstdint>
#include <cstring>

#include "layer.h"

// For a layer whose images and kernel are one pixel.
class BitsPass {
 public:
  explicit BitsPass(const Layer& layer) : l_(layer), rows_(layer.channels) {}

  void forward(const bool* x, const float* kernel, const float* bias, float* y) {
    for_strips(x, [&](Index to, Index o, auto& sums, auto for_rows) {
      std::memcpy(sums, bias + o, sizeof sums);
      for_rows([&](Index from, int v) { sums[v] += at(kernel + from); });
      std::memcpy(y + to, sums, sizeof sums);
    });
  }

  // `d_kernel` may be null.
  void backward(const bool* x, const float* dy, float* d_kernel, float* d_bias) {
    if (d_kernel) std::fill_n(d_kernel, l_.channels * l_.outputs, 0.f);
    std::fill_n(d_bias, l_.outputs, 0.f);
    for_strips(x, [&](Index from, Index o, auto& gradient, auto for_rows) {
      std::memcpy(gradient, dy + from, sizeof gradient);
      for (size_t v = 0; v < std::size(gradient); ++v) at(d_bias + o + v * kLanes) += gradient[v];
      if (d_kernel) for_rows([&](Index to, int v) { at(d_kernel + to) += gradient[v]; });
    });
  }

 private:
  // List where the rows of the true inputs start, and count them.
  Index find(const bool* x) {
    Index count = 0;
    for (Index first = 0; first < l_.channels; first += 64) {
      uint64_t bytes[8] = {}, bits = 0;
      const Index left = l_.channels - first;
      left >= 64 ? std::memcpy(bytes, x + first, 64) : std::memcpy(bytes, x + first, left);
      // The product gathers the lowest bit of each byte in its highest byte.
      UNROLLED for (int i = 0; i < 8; ++i) {
        bits |= (bytes[i] & 0x0101010101010101) * 0x0102040810204080 >> 56 << 8 * i;
      }
      for (; bits; bits &= bits - 1) rows_[count++] = (first + __builtin_ctzll(bits)) * l_.outputs;
    }
    return count;
  }

  template <int kWidth, class Visit>
  INLINED void strip(Index image, Index o, Index count, Visit visit) const {
    Floats registers[kWidth / kLanes];
    visit(image * l_.outputs + o, o, registers, [&](auto use) {
      for (Index k = 0; k < count; ++k) {
        const Index row = rows_[k] + o;
        UNROLLED for (int v = 0; v < kWidth / kLanes; ++v) use(row + v * kLanes, v);
      }
    });
  }

  // For each image, and each strip of its outputs that fits in registers.
  template <class Visit>
  INLINED void for_strips(const bool* x, Visit visit) {
    for (Index image = 0; image < l_.count; ++image) {
      Index count = find(x + image * l_.channels), o = 0;
      for (; o + 64 <= l_.outputs; o += 64) strip<64>(image, o, count, visit);
      for (; o < l_.outputs; o += kWidest) strip<kWidest>(image, o, count, visit);
    }
  }

  const Layer l_;
  std::vector<Index> rows_;
};
