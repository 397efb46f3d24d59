// What XLA calls. Every array has a first axis over groups, each of which has its own weights.
#include <atomic>
#include <thread>

#include "bits.h"
#include "layer.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

using Array = ffi::Buffer<ffi::F32>;
using Input = ffi::AnyBuffer;  // floats, or booleans for a dense layer
using Choices = ffi::Buffer<ffi::S32>;

constexpr Index kMostInImage = 1 << 24;          // floats, which keeps every offset within an int
constexpr Index kLeastProductsInPart = 1 << 22;  // Fewer take less time than waking a thread.

struct Options {
  int64_t stride, threads;
  bool pads, rectifies, pools;
};

template <class Buffer>
bool has_shape(const Buffer& buffer, std::initializer_list<Index> shape) {
  return std::equal(shape.begin(), shape.end(), buffer.dimensions().begin(),
                    buffer.dimensions().end());
}

// `y` and `bias` may be gradients. There is no layer if the shapes are wrong or unsupported.
std::optional<Layer> layer_of(Options o, Input x, Array kernel, Array bias, Array y,
                              Choices choice) {
  const auto in = x.dimensions(), taps = kernel.dimensions();
  if (in.size() != 5 || taps.size() != 5 || !x.element_count() || !kernel.element_count())
    return {};
  const Layer l{in[1],   in[2],    in[3],  in[4],       taps[1],
                taps[4], o.stride, o.pads, o.rectifies, o.pools};
  if (l.stride < 1 || l.stride > l.size || l.outputs % kWidest) return {};
  const bool is_dense = l.height * l.width * l.size == 1 && !l.pools;
  if (x.element_type() != ffi::F32 && !(x.element_type() == ffi::PRED && is_dense)) return {};
  if (l.convolved(l.height) < 1 || l.convolved(l.width) < 1) return {};
  if (l.height * l.width * std::max(l.channels, l.outputs) > kMostInImage) return {};
  const Index groups = in[0], rows = l.pooled(l.height), columns = l.pooled(l.width);
  const bool fits = has_shape(kernel, {groups, l.size, l.size, l.channels, l.outputs}) &&
                    has_shape(bias, {groups, l.outputs}) &&
                    has_shape(y, {groups, l.count, rows, columns, l.outputs}) &&
                    has_shape(choice, {groups, l.count, rows, columns, l.pools * l.outputs});
  return fits ? std::optional(l) : std::nullopt;
}

ffi::Error refusal() {
  return ffi::Error::InvalidArgument("jaxrl's native convolution cannot take these shapes");
}

// Call `work(task, thread)` for each task. This thread takes any that no other has begun, and so
// never waits for a pool that is busy.
template <class Work>
void share(ffi::ThreadPool& pool, Index threads, Index tasks, Work work) {
  struct Counts {
    std::atomic<Index> begun{0}, done{0};
  };
  auto counts = std::make_shared<Counts>();
  auto help = [counts, tasks, &work](Index thread) {
    for (Index task; (task = counts->begun++) < tasks; ++counts->done) work(task, thread);
  };
  for (Index i = 1; i < std::min(threads, tasks); ++i) pool.Schedule([help, i] { help(i); });
  help(0);
  while (counts->done < tasks) std::this_thread::yield();
}

// Call `visit(pass, share, group)` for each group, with the method that suits the layer. Threads
// share the images of each group or, if there are more groups than images, take whole groups.
template <class Visit>
ffi::Error run(ffi::ThreadPool pool, Options o, Layer l, Index groups, bool is_backward,
               Visit visit) {
  const Index products = l.count * l.convolved(l.height) * l.convolved(l.width) * l.size * l.size *
                         l.channels * l.outputs;
  const bool by_group = groups > l.count;
  const Index worthwhile = (by_group ? groups : 1) * products / kLeastProductsInPart;
  const Index most = std::min<Index>({std::max(groups, l.count), o.threads, worthwhile});
  const Index threads = most > 1 ? std::clamp<Index>(pool.num_threads(), 1, most) : 1;
  const Index teams = by_group ? threads : 1, parts = threads / teams;
  auto each = [&](auto pass) {
    std::vector<decltype(pass)> passes;
    passes.push_back(std::move(pass));
    for (Index i = 1; i < teams; ++i) passes.emplace_back(l, parts, is_backward);
    auto shared = [&](Index tasks, auto work) { share(pool, parts, tasks, work); };
    share(pool, teams, groups, [&](Index g, Index team) { visit(passes[team], shared, g); });
  };
  try {
    if (Winograd<3>::suits(l.size, l.stride, l.channels)) {
      each(Pass<Winograd<3>>(l, parts, is_backward));
    } else if (Winograd<2>::suits(l.size, l.stride, l.channels)) {
      each(Pass<Winograd<2>>(l, parts, is_backward));
    } else {
      each(Pass<Direct>(l, parts, is_backward));
    }
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "no memory for a convolution");
  }
  return ffi::Error::Success();
}

template <class Buffer>
auto* part(const Buffer& buffer, Index group) {
  const Index size = buffer.element_count() / buffer.dimensions()[0];
  return size ? buffer.typed_data() + group * size : nullptr;
}

template <class T>
const T* part(Input x, Index group) {
  return static_cast<const T*>(x.untyped_data()) + x.element_count() / x.dimensions()[0] * group;
}

ffi::Error forward(ffi::ThreadPool pool, Options o, Input x, Array kernel, Array bias,
                   ffi::Result<Array> y, ffi::Result<Choices> choice) {
  const auto layer = layer_of(o, x, kernel, bias, *y, *choice);
  if (!layer) return refusal();
  const Index groups = x.dimensions()[0];
  if (x.element_type() == ffi::PRED) {
    for (Index g = 0; g < groups; ++g) {
      BitsPass(*layer).forward(part<bool>(x, g), part(kernel, g), part(bias, g), part(*y, g));
    }
    return ffi::Error::Success();
  }
  return run(pool, o, *layer, groups, false, [&](auto& pass, auto share, Index g) {
    pass.forward(share, part<float>(x, g), part(kernel, g), part(bias, g), part(*y, g),
                 part(*choice, g));
  });
}

// `dx` has no channels if it is not wanted, and `d_kernel` no outputs.
ffi::Error backward(ffi::ThreadPool pool, Options o, Input x, Array kernel, Choices choice,
                    Array dy, ffi::Result<Array> dx, ffi::Result<Array> d_kernel,
                    ffi::Result<Array> d_bias) {
  const auto l = layer_of(o, x, kernel, *d_bias, dy, choice);
  if (!l) return refusal();
  const Index groups = x.dimensions()[0], channels = dx->element_count() ? l->channels : 0;
  if (!has_shape(*dx, {groups, l->count, l->height, l->width, channels})) return refusal();
  const Index outputs = d_kernel->element_count() ? l->outputs : 0;
  if (!has_shape(*d_kernel, {groups, l->size, l->size, l->channels, outputs})) return refusal();
  if (x.element_type() == ffi::PRED) {
    if (channels) return refusal();
    for (Index g = 0; g < groups; ++g) {
      BitsPass(*l).backward(part<bool>(x, g), part(dy, g), part(*d_kernel, g), part(*d_bias, g));
    }
    return ffi::Error::Success();
  }
  return run(pool, o, *l, groups, true, [&](auto& pass, auto share, Index g) {
    pass.backward(share, part<float>(x, g), part(kernel, g), part(choice, g), part(dy, g),
                  part(*dx, g), part(*d_kernel, g), part(*d_bias, g));
  });
}

}  // namespace

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(Options, ffi::StructMember<int64_t>("stride"),
                                      ffi::StructMember<int64_t>("threads"),
                                      ffi::StructMember<bool>("pads"),
                                      ffi::StructMember<bool>("rectifies"),
                                      ffi::StructMember<bool>("pools"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_forward, forward,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attrs<Options>()
                                  .Arg<Input>()
                                  .Arg<Array>()
                                  .Arg<Array>()
                                  .Ret<Array>()
                                  .Ret<Choices>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxrl_backward, backward,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attrs<Options>()
                                  .Arg<Input>()
                                  .Arg<Array>()
                                  .Arg<Choices>()
                                  .Arg<Array>()
                                  .Ret<Array>()
                                  .Ret<Array>()
                                  .Ret<Array>());
