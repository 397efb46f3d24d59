// One layer, `pool(convolve(relu(x)) + bias)`, and its gradients. The ReLU and the pool are
// optional.
#pragma once

#include <cmath>
#include <cstring>

#include "methods.h"

// Images are [count, height, width, channels], and padding is "SAME" or "VALID" as XLA has them.
struct Layer {
  Index count, height, width, channels, size, outputs, stride;
  bool pads, rectifies, pools;

  Index convolved(Index side) const { return divide_up(pads ? side : side - size + 1, stride); }
  Index pooled(Index side) const { return divide_up(convolved(side), pools ? 2 : 1); }
  Index border(Index side) const {
    return pads ? std::max<Index>((convolved(side) - 1) * stride + size - side, 0) / 2 : 0;
  }
  Index in_size() const { return height * width * channels; }
  Index out_size() const { return pooled(height) * pooled(width) * outputs; }
};

// How a few images lie in scratch space: padded, and with whole tiles.
struct Padded : Layer {
  Index rows, columns, in_row, out_row, in_image, out_image, corner, per_image, at_once;
  std::vector<Index> in_tiles, out_tiles;

  Padded(const Layer& layer, Index side, Index run, Index parts)
      : Layer(layer), rows(convolved(height)), columns(convolved(width)) {
    auto reach = [&](Index length) {
      const Index last = round_up(convolved(length), side) - 1;
      return std::max(last * stride + size, border(length) + length);
    };
    in_row = reach(width) * channels, in_image = reach(height) * in_row;
    out_row = round_up(columns, side) * outputs, out_image = round_up(rows, side) * out_row;
    corner = border(height) * in_row + border(width) * channels;
    per_image = divide_up(rows, side) * divide_up(columns, side);
    at_once = std::min(divide_up(count, parts), divide_up(run, per_image));
    for (Index n = 0; n < at_once; ++n) {
      for (Index y = 0; y < rows; y += side) {
        for (Index x = 0; x < columns; x += side) {
          in_tiles.push_back(n * in_image + stride * (y * in_row + x * channels));
          out_tiles.push_back(n * out_image + y * out_row + x * outputs);
        }
      }
    }
  }

  Filter filter() const { return {size, stride, channels, outputs, in_row, out_row}; }

  // For each row of `n` input images: where it starts in them, and where in the padded ones.
  template <class Visit>
  void for_rows(Index n, Visit visit) const {
    for (Index i = 0; i < n; ++i) {
      for (Index y = 0; y < height; ++y) {
        visit((i * height + y) * width * channels, i * in_image + corner + y * in_row);
      }
    }
  }

  void read(Index n, const float* __restrict x, float* __restrict in) const {
    const float least = rectifies ? 0 : -INFINITY;
    for_rows(n, [&, length = width * channels](Index from, Index to) {
      for (Index i = 0; i < length; ++i) in[to + i] = x[from + i] < least ? least : x[from + i];
    });
  }

  void write_gradient(Index n, const float* __restrict x, const float* __restrict d_in,
                      float* __restrict dx) const {
    for_rows(n, [&, length = width * channels, passes = !rectifies](Index to, Index from) {
      for (Index i = 0; i < length; ++i) {
        const float gradient = d_in[from + i];
        dx[to + i] = passes | (x[to + i] > 0) ? gradient : 0;
      }
    });
  }

  void write(const float* out, const float* bias, float* y) const {
    for (Index row = 0; row < rows; ++row, out += out_row) {
      for (Index i = 0; i < columns * outputs; i += outputs, y += outputs) {
        for (Index o = 0; o < outputs; o += kLanes) at(y + o) = at(out + i + o) + at(bias + o);
      }
    }
  }

  // The first greatest value of each 3 x 3 window, or a NaN. `choice` gets its pixel's offset.
  void write_pooled(const float* out, const float* bias, float* y, int* choice) const {
    for (Index top = -(rows % 2); top + 1 < rows; top += 2) {
      for (Index left = -(columns % 2); left + 1 < columns; left += 2) {
        int window[9];  // One that hangs over the edge repeats the pixels there.
        UNROLLED for (int i = 0; i < 9; ++i) {
          window[i] = std::clamp<Index>(top + i / 3, 0, rows - 1) * out_row +
                      std::clamp<Index>(left + i % 3, 0, columns - 1) * outputs;
        }
        for (Index o = 0; o < outputs; o += kLanes, y += kLanes, choice += kLanes) {
          Floats best = at(out + window[0] + o);
          Ints where = Ints{} + window[0];
          UNROLLED for (int i = 1; i < 9; ++i) {
            const Floats value = at(out + window[i] + o);
            const auto wins = (value > best) | (value != value);
            best = wins ? value : best, where = wins ? Ints{} + window[i] : where;
          }
          at(y) = best + at(bias + o);
          std::memcpy(choice, &where, sizeof where);
        }
      }
    }
  }

  void read_gradient(const float* dy, const int* choice, float* d_out, float* d_bias) const {
    const Index total = out_size(), length = columns * outputs;
    for (Index o = 0; o < outputs; o += kLanes) {
      Floats sum = {};
      for (Index i = o; i < total; i += outputs) sum += at(dy + i);
      at(d_bias + o) += sum;
    }
    if (!pools) {
      for (Index y = 0; y < rows; ++y) std::copy_n(dy + y * length, length, d_out + y * out_row);
      return;
    }
    std::fill_n(d_out, out_image, 0.f);
    const unsigned last = out_image - outputs;  // No choice can lead outside.
    for (Index i = 0; i < total; i += outputs) {
      for (Index o = 0; o < outputs; ++o) {
        d_out[std::min<unsigned>(choice[i + o], last) + o] += dy[i + o];
      }
    }
  }
};

// A layer's images, shared among `parts` threads. `share(count, work)` calls `work(task, thread)`.
template <class Method>
class Pass {
 public:
  Pass(const Layer& layer, Index parts, bool is_backward)
      : p_(layer, Method::kSide, Method::kRun, parts),
        method_(p_.filter()),
        sums_size_(method_.gradient_size() + layer.outputs) {
    const Index in = p_.at_once * p_.in_image, out = p_.at_once * p_.out_image;
    for (Index i = 0; i < parts; ++i) {
      parts_.push_back({Scratch(in), Scratch(out), Scratch(method_.work_size()),
                        Scratch(is_backward * (in + kWidest)), Scratch(is_backward * sums_size_)});
      std::fill_n(+parts_[i].in, in, 0.f);
      std::fill_n(+parts_[i].out, is_backward * out, 0.f);
    }
  }

  template <class Share>
  void forward(Share share, const float* x, const float* kernel, const float* bias, float* y,
               int* choice) {
    share(p_.filter().slices(), [&](Index slice, Index) { method_.take(kernel, slice); });
    share(divide_up(p_.count, p_.at_once), [&](Index block, Index thread) {
      const Part& s = parts_[thread];
      const Index first = block * p_.at_once, n = std::min(p_.at_once, p_.count - first);
      p_.read(n, x + first * p_.in_size(), s.in);
      for_runs(n, [&](Tiles tiles) { method_.forward(tiles, s.in, s.out, s.work); });
      for (Index i = 0; i < n; ++i) {
        const Index to = (first + i) * p_.out_size();
        const float* out = s.out + i * p_.out_image;
        p_.pools ? p_.write_pooled(out, bias, y + to, choice + to) : p_.write(out, bias, y + to);
      }
    });
  }

  // `dx` and `d_kernel` may be null.
  template <class Share>
  void backward(Share share, const float* x, const float* kernel, const int* choice,
                const float* dy, float* dx, float* d_kernel, float* d_bias) {
    const Index skipped = d_kernel ? 0 : method_.gradient_size();  // The bias's sums come last.
    share(dx ? p_.filter().slices() : 0,
          [&](Index slice, Index) { method_.take_turned(kernel, slice); });
    share(parts_.size(), [&](Index index, Index) {
      const Part& s = parts_[index];
      float *d_in = dx ? +s.d_in : nullptr, *sums = d_kernel ? +s.sums : nullptr;
      std::fill(s.sums + skipped, s.sums + sums_size_, 0.f);
      for_images(index, [&](Index first, Index n) {
        const Index start = first * p_.in_size();
        if (sums) p_.read(n, x + start, s.in);
        for (Index i = 0; i < n; ++i) {
          const Index from = (first + i) * p_.out_size();
          p_.read_gradient(dy + from, choice + p_.pools * from, s.out + i * p_.out_image,
                           s.sums + method_.gradient_size());
        }
        if (dx) std::fill_n(d_in, n * p_.in_image + kWidest, 0.f);
        for_runs(n, [&](Tiles tiles) { method_.backward(tiles, s.in, s.out, d_in, sums, s.work); });
        if (dx) p_.write_gradient(n, x + start, d_in, dx + start);
      });
    });
    float* sums = parts_[0].sums;  // They are added in order, so timing changes nothing.
    for (size_t index = 1; index < parts_.size(); ++index) {
      const float* others = parts_[index].sums;
      for (Index i = skipped; i < sums_size_; i += kLanes) at(sums + i) += at(others + i);
    }
    if (d_kernel) method_.finish(sums, d_kernel);
    std::copy_n(sums + method_.gradient_size(), p_.outputs, d_bias);
  }

 private:
  struct Part {
    Scratch in, out, work, d_in, sums;
  };

  template <class Visit>
  void for_images(Index index, Visit visit) const {
    const Index parts = parts_.size(), end = p_.count * (index + 1) / parts;
    for (Index first = p_.count * index / parts; first < end; first += p_.at_once) {
      visit(first, std::min(p_.at_once, end - first));
    }
  }

  template <class Visit>
  void for_runs(Index images, Visit visit) const {
    const Index count = images * p_.per_image;
    for (Index i = 0; i < count; i += Method::kRun) {
      visit(Tiles{std::min(Method::kRun, count - i), &p_.in_tiles[i], &p_.out_tiles[i]});
    }
  }

  const Padded p_;
  Method method_;
  const Index sums_size_;
  std::vector<Part> parts_;
};
