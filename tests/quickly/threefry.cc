// Threefry-2x32 (Salmon et al., 2011). An argument is one number, or has the results' shape.

#include <cstdint>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using In = ffi::Buffer<ffi::U32>;
using Out = ffi::ResultBuffer<ffi::U32>;

ffi::Error Hash(In key0, In key1, In count0, In count1, Out first, Out second) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  for (size_t i = 0, size = first->element_count(); i < size; ++i) {
    auto at = [i](In& x) { return x.typed_data()[x.element_count() == 1 ? 0 : i]; };
    uint32_t key[3] = {at(key0), at(key1), at(key0) ^ at(key1) ^ 0x1BD11BDA};
    uint32_t x = at(count0) + key[0], y = at(count1) + key[1];
    for (uint32_t group = 1; group <= 5; ++group) {
      for (int bits : kRotations[(group - 1) % 2]) {
        x += y;
        y = x ^ (y << bits | y >> (32 - bits));
      }
      x += key[group % 3];
      y += key[(group + 1) % 3] + group;
    }
    first->typed_data()[i] = x;
    second->typed_data()[i] = y;
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    threefry, Hash, ffi::Ffi::Bind().Arg<In>().Arg<In>().Arg<In>().Arg<In>().Ret<In>().Ret<In>());
