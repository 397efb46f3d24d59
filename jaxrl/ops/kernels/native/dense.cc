// The calls that train dense layers. A layer's passes have one option, which is its activation.
#include "dense.h"

#include <vector>

#include "calls.h"
#include "moments.h"
#include "orthogonal.h"

namespace {

constexpr Index kMostParts = 32;
constexpr Index kTrueShare = 8;  // About one boolean in so many is true, in a game's frame.

// `y` and `bias` may be gradients.
Dense layer_of(Call call, Array x, Array weight, Array bias, Array y) {
  const Dense l{x[2], weight[1], Activation(call.option(0)), x.dtype == XLA_FFI_DataType_PRED};
  require(x[0] && x.group_size() && weight.group_size());
  require(Activation::kNone <= l.activation && l.activation <= Activation::kRelu);
  x.expect({x[0], x[1], l.inputs}, l.takes_bits ? x.dtype : XLA_FFI_DataType_F32);
  weight.expect({x[0], l.outputs, l.inputs});
  bias.expect({x[0], l.outputs});
  y.expect({x[0], x[1], l.outputs});
  return l;
}

// The rows of each group are cut into parts. These depend on the group's shapes alone, so that no
// sum is changed by the number of threads, or of groups.
struct Job {
  Dense l;
  Array x;
  Index groups = x[0], rows = x[1];
  Index products = rows * l.inputs * l.outputs / (l.takes_bits ? kTrueShare : 1);
  Index parts = std::clamp<Index>(products / kLeastProductsInPart, 1, std::min(rows, kMostParts));

  // Call `visit(group, part, inputs, first, scratch)`, where `first` counts all groups' rows.
  template <class Visit>
  void run(Call call, Visit visit) const {
    const Index threads = call.threads(groups * parts, groups * products), size = l.scratch_size();
    const Index row_bytes = l.inputs * (l.takes_bits ? 1 : 4);
    const Scratch scratch(threads * size);
    call.share(threads, groups * parts, [&](Index task, Index thread) {
      const Index g = task / parts, p = task % parts, start = rows * p / parts;
      const Index first = g * rows + start, count = rows * (p + 1) / parts - start;
      visit(g, p, {x.group<char>(0) + first * row_bytes, count}, first, scratch + thread * size);
    });
  }
};

void forward(Call call) {
  const Array x = call.argument(0), weight = call.argument(1), bias = call.argument(2);
  const Array y = call.result(0);
  const Dense l = layer_of(call, x, weight, bias, y);
  Job{l, x}.run(call, [&](Index g, Index, Inputs inputs, Index first, float* scratch) {
    l.forward(inputs, weight.group(g), bias.group(g), y.group(0) + first * l.outputs, scratch);
  });
}

// `dx` and `d_weight` have no inputs if they are not wanted.
void backward(Call call) {
  const Array x = call.argument(0), weight = call.argument(1);
  const Array y = call.argument(2), dy = call.argument(3);
  const Array dx = call.result(0), d_weight = call.result(1), d_bias = call.result(2);
  const Dense l = layer_of(call, x, weight, d_bias, dy);
  const Job job{l, x};
  const Index weights = d_weight.group_size(), others = job.parts - 1;
  y.expect({job.groups, job.rows, l.outputs});
  dx.expect({job.groups, job.rows, dx.group_size() && !l.takes_bits ? l.inputs : 0});
  d_weight.expect({job.groups, l.outputs, weights ? l.inputs : 0});

  // A group's first part writes its sums to the results, and each other part to a row of these.
  const Scratch kept(job.groups * others * (weights + l.outputs));
  const Matrix sums{kept, weights + l.outputs};
  job.run(call, [&](Index g, Index p, Inputs inputs, Index first, float* scratch) {
    float* own = p ? sums[g * others + p - 1] : nullptr;
    l.backward(inputs, weight.group(g), y.group(0) + first * l.outputs,
               dy.group(0) + first * l.outputs,
               dx.group_size() ? dx.group(0) + first * l.inputs : nullptr,
               own && weights ? own : d_weight.group(g), own ? own + weights : d_bias.group(g),
               scratch);
  });
  for (Index row = 0; row < job.groups * others; ++row) {
    float *to_weight = d_weight.group(row / others), *to_bias = d_bias.group(row / others);
    for (Index i = 0; i < weights; ++i) to_weight[i] += sums[row][i];
    for (Index i = 0; i < l.outputs; ++i) to_bias[i] += sums[row][weights + i];
  }
}

// Its options are whether to transpose the result, and the bits of the gain.
void orthogonal(Call call) {
  const Array x = call.argument(0), y = call.result(0);
  const Index rows = x[1], columns = x[2];
  const bool turns = call.option(0);
  const int32_t bits = call.option(1);
  float gain;
  std::memcpy(&gain, &bits, sizeof gain);
  x.expect({x[0], rows, columns});
  y.expect({x[0], turns ? columns : rows, turns ? rows : columns});
  for (Index g = 0; g < x[0]; ++g) {
    orthonormalize(rows, columns, x.group(g), gain, y.group(g), turns ? 1 : columns,
                   turns ? rows : 1);
  }
}

// Its results take the places of all arguments but the first, which is a `Rule`. They are one or
// two moments, whose count is the option, and then the gradients that each moment has end to end.
void descend(Call call) {
  constexpr Index kMostInPiece = 1 << 14, kProductsAsSlow = 64;  // as the step of one weight
  const Index moments = call.option(0);
  require(moments == 1 || moments == 2);
  const Array rule = call.argument(0), mean = call.result(0), square = call.result(moments - 1);
  const Index groups = rule[0];
  rule.expect({groups, sizeof(Rule) / 4});

  struct Piece {
    Index result, first, count, place;
    float squares;
  };
  std::vector<Piece> pieces;
  Index size = 0;
  for (Index i = moments; i < call.results(); ++i) {
    const Index count = call.result(i)[1];
    call.result(i).expect({groups, count});
    for (Index first = 0; first < count; first += kMostInPiece) {
      pieces.push_back({i, first, std::min(kMostInPiece, count - first), size + first, 0.f});
    }
    size += count;
  }
  mean.expect({groups, size}), square.expect({groups, size});

  const Index tasks = pieces.size(), threads = call.threads(tasks, size * kProductsAsSlow);
  for (Index g = 0; g < groups; ++g) {
    const Rule& r = *reinterpret_cast<Rule*>(rule.group(g));
    auto gradient = [&](Piece p) { return call.result(p.result).group(g) + p.first; };
    double squares = 0;
    if (r.max_norm < INFINITY) {
      call.share(threads, tasks, [&](Index i, Index) {
        pieces[i].squares = sum_of_squares(pieces[i].count, gradient(pieces[i]));
      });
      for (const Piece& p : pieces) squares += p.squares;
    }
    call.share(threads, tasks, [&](Index i, Index) {
      const Piece p = pieces[i];
      r.step(p.count, std::sqrt(squares), gradient(p),
             moments == 2 ? mean.group(g) + p.place : nullptr, square.group(g) + p.place);
    });
  }
}

}  // namespace

EXPORT(jaxrl_dense_forward, forward)
EXPORT(jaxrl_dense_backward, backward)
EXPORT(jaxrl_dense_orthogonal, orthogonal)
EXPORT(jaxrl_dense_descend, descend)
