// A product with a row of booleans, which is the sum of the rows of weights whose inputs are true.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "product.h"

// Of a row of `size` booleans and a matrix `[size, width]`.
class Bits {
 public:
  Bits(Index size, Index width) : size_(size), width_(width) {}

  // `y += x matrix`
  void gather(const bool* x, const float* matrix, float* y) const {
    for_strips(x, [&](Index column, auto& sums, auto for_rows) {
      std::memcpy(sums, y + column, sizeof sums);
      for_rows([&](Index from, int v) { sums[v] += at(matrix + from); });
      std::memcpy(y + column, sums, sizeof sums);
    });
  }

  // `matrix += xᵀ y`
  void scatter(const bool* x, const float* y, float* matrix) const {
    for_strips(x, [&](Index column, auto& terms, auto for_rows) {
      std::memcpy(terms, y + column, sizeof terms);
      for_rows([&](Index to, int v) { at(matrix + to) += terms[v]; });
    });
  }

 private:
  static constexpr Index kAtOnce = 512;

  // List where the rows of the true inputs start, and count them.
  Index find(const bool* x, Index begin, Index end, Index* rows) const {
    Index count = 0;
    for (Index first = begin; first < end; first += 64) {
      uint64_t bytes[8] = {}, bits = 0;
      const Index left = end - first;
      left >= 64 ? std::memcpy(bytes, x + first, 64) : std::memcpy(bytes, x + first, left);
      // The product gathers the lowest bit of each byte in its highest byte.
      UNROLLED for (int i = 0; i < 8; ++i) {
        bits |= (bytes[i] & 0x0101010101010101) * 0x0102040810204080 >> 56 << 8 * i;
      }
      for (; bits; bits &= bits - 1) rows[count++] = (first + __builtin_ctzll(bits)) * width_;
    }
    return count;
  }

  template <int kWidth, class Visit>
  INLINED static void strip(Index column, const Index* rows, Index count, Visit visit) {
    Floats registers[kWidth / kLanes];
    visit(column, registers, [&](auto use) {
      for (Index k = 0; k < count; ++k) {
        const Index row = rows[k] + column;
        UNROLLED for (int v = 0; v < kWidth / kLanes; ++v) use(row + v * kLanes, v);
      }
    });
  }

  // For each strip of columns that fits in registers.
  template <class Visit>
  INLINED void for_strips(const bool* x, Visit visit) const {
    Index rows[kAtOnce];
    for (Index begin = 0; begin < size_; begin += kAtOnce) {
      Index count = find(x, begin, std::min(begin + kAtOnce, size_), rows), column = 0;
      for (; column + 64 <= width_; column += 64) strip<64>(column, rows, count, visit);
      for (; column < width_; column += kWidest) strip<kWidest>(column, rows, count, visit);
    }
  }

  const Index size_, width_;
};
