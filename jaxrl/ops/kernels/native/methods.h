// Two ways to convolve padded images. Each takes a run of tiles at a time, to stay in cache.
#pragma once

#include <algorithm>
#include <vector>

#include "product.h"

// A kernel [size, size, channels, outputs], and the floats in a row of each padded image.
struct Filter {
  Index size, stride, channels, outputs, in_row, out_row;

  Index depth() const { return size * size * channels; }
  Index slices() const { return outputs / kWidest; }
  Index span() const { return round_up(size * channels, kWidest); }
};

// Where each tile starts, in the input and in the output.
struct Tiles {
  Index count;
  const Index *in, *out;
};

// Weights are made ready in slices, which threads can share. There is one for every 16 outputs.
// This writes one slice of the kernel as [outputs, size, span], padded with zeros.
inline void turn(const Filter& f, const float* kernel, Index slice, float* turned) {
  const Index length = f.size * f.channels, span = f.span(), first = slice * kWidest;
  for (Index row = 0; row < f.size; ++row) {
    const Matrix from{const_cast<float*>(kernel) + row * length * f.outputs + first, f.outputs};
    const Matrix to{turned + (first * f.size + row) * span, f.size * span};
    transpose(length, kWidest, from, to);
    for (Index o = 0; o < kWidest; ++o) std::fill(to[o] + length, to[o] + span, 0.f);
  }
}

// A tile is one pixel, and its patch is a row of a matrix product.
class Direct {
 public:
  static constexpr Index kSide = 1, kRun = 192;

  explicit Direct(const Filter& f) : f_(f), weights_(f.outputs * f.size * f.span()) {
    const Index length = f.size * f.channels;
    for (Index i = 0; i < f.depth(); ++i) taps_.push_back(i / length * f.in_row + i % length);
  }

  Index work_size() const { return 0; }
  Index gradient_size() const { return f_.depth() * f_.outputs; }

  void take(const float* kernel, Index slice) {
    const Index size = f_.depth() * kWidest;
    std::copy_n(kernel + slice * size, size, weights_ + slice * size);
  }
  void take_turned(const float* kernel, Index slice) { turn(f_, kernel, slice, weights_); }
  void finish(const float* sums, float* kernel) const {
    std::copy_n(sums, gradient_size(), kernel);
  }

  void forward(Tiles t, const float* in, float* out, float*) const {
    const Scattered patches{in, t.in, taps_.data()};
    product<false>({t.count, f_.depth(), f_.outputs}, patches, weights_, f_.outputs,
                   Rows{out, t.out});
  }

  // Adds to `sums` and `d_in`, unless they are null. It may add zeros a little past the end.
  void backward(Tiles t, const float* in, const float* d_out, float* d_in, float* sums,
                float*) const {
    const Index width = f_.outputs, span = f_.span();
    if (sums) {
      product<true>({f_.depth(), t.count, width}, Scattered{in, taps_.data(), t.in},
                    d_out + t.out[0], width, Rows{sums, Every{width}});
    }
    for (Index row = 0; d_in && row < f_.size; ++row) {
      product<true>({t.count, width, span}, Scattered{d_out, t.out, Every{1}},
                    weights_ + row * span, f_.size * span, Rows{d_in + row * f_.in_row, t.in});
    }
  }

 private:
  Filter f_;
  Scratch weights_;
  std::vector<Index> taps_;
};

// Winograd's minimal filtering (Lavin and Gray, 2016), at the points 0, 1, -1, 2, -2 and infinity:
//
//     tile of the output = A' [(G kernel G') * (B' tile of the input B)] A
//
// Tiles of 6 x 6 give 4 x 4 outputs of 3 x 3 taps, or 5 x 5 of 2 x 2, with 36 multiplications in
// place of 144 or 100. A stride makes each square of that many pixels one pixel with more channels.
template <int kTaps>
class Winograd {
 public:
  static constexpr Index kSide = 7 - kTaps, kRun = 24;

  static bool suits(Index size, Index stride, Index channels) {
    return size == kTaps * stride && stride * channels % kWidest == 0;
  }

  explicit Winograd(const Filter& f)
      : f_(f),
        pixel_(f.stride * f.channels),
        depth_(f.stride * pixel_),
        in_step_(36 * depth_ + kWidest),
        out_step_(36 * f.outputs + kWidest),
        point_(depth_ * f.outputs + kWidest),
        weights_(36 * point_),
        turned_(f.depth() * f.outputs) {}

  Index work_size() const { return kRun * (in_step_ + out_step_); }
  Index gradient_size() const { return 36 * point_; }

  void take(const float* kernel, Index slice) {
    for_weights(slice, [&](Index tap, Index down, Index across, Index point) {
      transform<G>(kernel + tap, down, across, weights_ + point, 6 * point_, point_);
    });
  }

  void take_turned(const float* kernel, Index slice) {
    turn(f_, kernel, slice, turned_);
    for (Index o = slice * kWidest; o < (slice + 1) * kWidest; ++o) {
      for_channels(f_.span(), [&](Index tap, Index d) {
        transform<G>(turned_ + o * f_.depth() + tap, f_.stride * f_.span(), pixel_,
                     weights_ + o * depth_ + d, 6 * point_, point_);
      });
    }
  }

  void finish(const float* sums, float* kernel) const {
    for (Index slice = 0; slice < f_.slices(); ++slice) {
      for_weights(slice, [&](Index tap, Index down, Index across, Index point) {
        transform<Turned<G>>(sums + point, 6 * point_, point_, kernel + tap, down, across);
      });
    }
  }

  void forward(Tiles t, const float* in, float* out, float* work) const {
    const Index width = f_.outputs;
    float* products = work + kRun * in_step_;
    gather(t, in, work);
    for (int p = 0; p < 36; ++p) {
      product<false>({t.count, depth_, width},
                     Scattered{work + p * depth_, Every{in_step_}, Every{1}}, weights_ + p * point_,
                     width, Rows{products + p * width, Every{out_step_}});
    }
    for (Index i = 0; i < t.count; ++i) {
      for (Index o = 0; o < width; o += kLanes) {
        transform<Turned<A>>(products + i * out_step_ + o, 6 * width, width, out + t.out[i] + o,
                             f_.out_row, width);
      }
    }
  }

  // Each step of `forward` is linear, so this takes their transposes in reverse.
  void backward(Tiles t, const float* in, const float* d_out, float* d_in, float* sums,
                float* work) const {
    const Index width = f_.outputs;
    float* products = work + kRun * in_step_;
    if (sums) gather(t, in, work);
    for (Index i = 0; i < t.count; ++i) {
      for (Index o = 0; o < width; o += kLanes) {
        transform<A>(d_out + t.out[i] + o, f_.out_row, width, products + i * out_step_ + o,
                     6 * width, width);
      }
    }
    for (int p = 0; p < 36; ++p) {
      float *left = work + p * depth_, *right = products + p * width;
      if (sums) {
        product<true>({depth_, t.count, width}, Scattered{left, Every{1}, Every{in_step_}}, right,
                      out_step_, Rows{sums + p * point_, Every{width}});
      }
      if (!d_in) continue;
      product<false>({t.count, width, depth_}, Scattered{right, Every{out_step_}, Every{1}},
                     weights_ + p * point_, depth_, Rows{left, Every{in_step_}});
    }
    for (Index i = 0; d_in && i < t.count; ++i) {
      for_channels(f_.in_row, [&](Index offset, Index d) {
        transform<B, true>(work + i * in_step_ + d, 6 * depth_, depth_, d_in + t.in[i] + offset,
                           f_.stride * f_.in_row, pixel_);
      });
    }
  }

 private:
  // Powers of each point. Infinity keeps only the highest.
  template <int kCount>
  struct Powers {
    static constexpr int kRows = 6, kColumns = kCount;
    static constexpr float entry(int i, int j) {
      constexpr float points[] = {0, 1, -1, 2, -2};
      return i == 5 ? j == kCount - 1 : j == 0 ? 1 : points[i] * entry(i, j - 1);
    }
  };
  using A = Powers<kSide>;
  struct G : Powers<kTaps> {
    static constexpr float entry(int i, int j) {
      constexpr float divisors[] = {4, -6, -6, 24, 24, 1};
      return Powers<kTaps>::entry(i, j) / divisors[i];
    }
  };
  // Column j has the coefficients of the polynomial that is zero at every point but the j-th.
  struct B {
    static constexpr int kRows = 6, kColumns = 6;
    static constexpr float entry(int i, int j) {
      constexpr float polynomials[6][6] = {{4, 0, -5, 0, 1, 0},  {0, -4, -4, 1, 1, 0},
                                           {0, 4, -4, -1, 1, 0}, {0, -2, -1, 2, 1, 0},
                                           {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}};
      return polynomials[j][i];
    }
  };
  template <class M>
  struct Turned {
    static constexpr int kRows = M::kColumns, kColumns = M::kRows;
    static constexpr float entry(int i, int j) { return M::entry(j, i); }
  };

  template <class M>
  struct Table {
    float entries[M::kRows][M::kColumns] = {};
    constexpr Table() {
      for (int i = 0; i < M::kRows; ++i) {
        for (int j = 0; j < M::kColumns; ++j) entries[i][j] = M::entry(i, j);
      }
    }
  };

  // Row i of M times x. Once unrolled, it has no trace of the zeros.
  template <class M>
  static INLINED Floats dot(int i, const Floats* x) {
    constexpr Table<M> table;
    Floats sum = -Floats{};  // Only -0 leaves every number as it is, so that the compiler drops it.
    UNROLLED for (int j = M::kColumns - 1; j >= 0; --j) {
      if (table.entries[i][j] != 0) sum += table.entries[i][j] * x[j];
    }
    return sum;
  }

  // `y = M x M'`, for a square of vectors. `down` and `across` are the steps between them.
  template <class M, bool kAdds = false>
  static INLINED void transform(const float* x, Index down, Index across, float* y, Index y_down,
                                Index y_across) {
    Floats half[M::kRows][M::kColumns], column[M::kColumns];
    for (int j = 0; j < M::kColumns; ++j, x += across) {
      UNROLLED for (int i = 0; i < M::kColumns; ++i) column[i] = at(x + i * down);
      UNROLLED for (int i = 0; i < M::kRows; ++i) half[i][j] = dot<M>(i, column);
    }
    for (int i = 0; i < M::kRows; ++i, y += y_down) {
      UNROLLED for (int j = 0; j < M::kColumns; ++j) column[j] = half[i][j];
      UNROLLED for (int j = 0; j < M::kRows; ++j) {
        at(y + j * y_across) = kAdds ? at(y + j * y_across) + dot<M>(j, column) : dot<M>(j, column);
      }
    }
  }

  // For each vector of a square's channels: its offset among rows of this length, and its number.
  template <class Visit>
  INLINED void for_channels(Index row, Visit visit) const {
    for (Index y = 0; y < f_.stride; ++y) {
      for (Index c = 0; c < pixel_; c += kLanes) visit(y * row + c, y * pixel_ + c);
    }
  }

  // For each vector of weights: its first tap, the steps between taps, and its place in a point.
  template <class Visit>
  INLINED void for_weights(Index slice, Visit visit) const {
    const Index across = pixel_ * f_.outputs, row = kTaps * across, size = pixel_ * kWidest;
    for (Index y = 0; y < f_.stride; ++y) {
      for (Index i = slice * size; i < (slice + 1) * size; i += kLanes) {
        visit(y * row + i, f_.stride * row, across, y * across + i);
      }
    }
  }

  void gather(Tiles t, const float* in, float* work) const {
    for (Index i = 0; i < t.count; ++i) {
      for_channels(f_.in_row, [&](Index offset, Index d) {
        transform<Turned<B>>(in + t.in[i] + offset, f_.stride * f_.in_row, pixel_,
                             work + i * in_step_ + d, 6 * depth_, depth_);
      });
    }
  }

  const Filter f_;
  // The steps have a cache line to spare, or their rows would compete for a few places in the
  // cache.
  const Index pixel_, depth_, in_step_, out_step_, point_;
  Scratch weights_, turned_;
};
