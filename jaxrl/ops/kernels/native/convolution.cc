// The calls of a convolution. The options are its stride, and whether it pads, rectifies and pools.
#include "calls.h"
#include "layer.h"

namespace {

constexpr Index kMostInImage = 1 << 24;  // floats, which keeps every offset within an int

// `y` and `bias` may be gradients.
Layer layer_of(Call call, Array x, Array kernel, Array bias, Array y, Array choice) {
  const bool pads = call.option(1), rectifies = call.option(2), pools = call.option(3);
  const Index stride = call.option(0);
  const Layer l{x[1], x[2], x[3], x[4], kernel[1], kernel[4], stride, pads, rectifies, pools};
  require(x[0] && x.group_size() && kernel.group_size());
  require(1 <= l.stride && l.stride <= l.size && l.outputs % kWidest == 0);
  require(l.convolved(l.height) >= 1 && l.convolved(l.width) >= 1);
  require(l.height * l.width * std::max(l.channels, l.outputs) <= kMostInImage);
  const Index groups = x[0], rows = l.pooled(l.height), columns = l.pooled(l.width);
  x.expect({groups, l.count, l.height, l.width, l.channels});
  kernel.expect({groups, l.size, l.size, l.channels, l.outputs});
  bias.expect({groups, l.outputs});
  y.expect({groups, l.count, rows, columns, l.outputs});
  choice.expect({groups, l.count, rows, columns, l.pools * l.outputs}, XLA_FFI_DataType_S32);
  return l;
}

// Call `visit(pass, share, group)` for each group, with the method that suits the layer. Threads
// share the images of each group or, if there are more groups than images, take whole groups.
template <class Visit>
void run(Call call, Layer l, Index groups, bool is_backward, Visit visit) {
  const Index products = l.count * l.convolved(l.height) * l.convolved(l.width) * l.size * l.size *
                         l.channels * l.outputs;
  const bool by_group = groups > l.count;
  const Index threads = call.threads(std::max(groups, l.count), (by_group ? groups : 1) * products);
  const Index teams = by_group ? threads : 1, parts = threads / teams;
  auto each = [&](auto pass) {
    std::vector<decltype(pass)> passes;
    passes.push_back(std::move(pass));
    for (Index i = 1; i < teams; ++i) passes.emplace_back(l, parts, is_backward);
    auto shared = [&](Index tasks, auto work) { call.share(parts, tasks, work); };
    call.share(teams, groups, [&](Index g, Index team) { visit(passes[team], shared, g); });
  };
  if (Winograd<3>::suits(l.size, l.stride, l.channels)) {
    each(Pass<Winograd<3>>(l, parts, is_backward));
  } else if (Winograd<2>::suits(l.size, l.stride, l.channels)) {
    each(Pass<Winograd<2>>(l, parts, is_backward));
  } else {
    each(Pass<Direct>(l, parts, is_backward));
  }
}

void forward(Call call) {
  const Array x = call.argument(0), kernel = call.argument(1), bias = call.argument(2);
  const Array y = call.result(0), choice = call.result(1);
  const Layer l = layer_of(call, x, kernel, bias, y, choice);
  run(call, l, x[0], false, [&](auto& pass, auto share, Index g) {
    pass.forward(share, x.group(g), kernel.group(g), bias.group(g), y.group(g),
                 choice.group<int>(g));
  });
}

// `dx` has no channels if it is not wanted, and `d_kernel` no outputs.
void backward(Call call) {
  const Array x = call.argument(0), kernel = call.argument(1);
  const Array choice = call.argument(2), dy = call.argument(3);
  const Array dx = call.result(0), d_kernel = call.result(1), d_bias = call.result(2);
  const Layer l = layer_of(call, x, kernel, d_bias, dy, choice);
  dx.expect({x[0], l.count, l.height, l.width, dx.group_size() ? l.channels : 0});
  d_kernel.expect({x[0], l.size, l.size, l.channels, d_kernel.group_size() ? l.outputs : 0});
  run(call, l, x[0], true, [&](auto& pass, auto share, Index g) {
    pass.backward(share, x.group(g), kernel.group(g), choice.group<int>(g), dy.group(g),
                  dx.group(g), d_kernel.group(g), d_bias.group(g));
  });
}

}  // namespace

EXPORT(jaxrl_convolution_forward, forward)
EXPORT(jaxrl_convolution_backward, backward)
