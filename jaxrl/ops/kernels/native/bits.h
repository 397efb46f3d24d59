// A product with a row of booleans, which is the sum of the rows of weights whose inputs are true.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "product.h"

// Of a row of `size` booleans and a matrix `[size, width]`, whose rows are `step` apart.
class Bits {
 public:
  Bits(Index size, Index width, Index step) : size_(size), width_(width), step_(step) {}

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

  // A bit for each of 16 booleans.
  INLINED static uint64_t packed(const bool* x) {
#ifdef __SSE2__
    typedef char Bytes __attribute__((vector_size(16), aligned(1), may_alias));
    return __builtin_ia32_pmovmskb128(-*reinterpret_cast<const Bytes*>(x));
#else
    uint64_t bytes[2];
    std::memcpy(bytes, x, 16);
    // The product gathers the lowest bit of each byte in its highest byte.
    return bytes[0] * 0x0102040810204080 >> 56 | bytes[1] * 0x0102040810204080 >> 56 << 8;
#endif
  }

  // List the true inputs from `begin` to `end`, and count them.
  static Index find(const bool* x, Index begin, Index end, int* rows) {
    Index count = 0;
    for (Index first = begin; first < end; first += 64) {
      uint64_t bits = 0;
      Index i = 0, size = std::min<Index>(end - first, 64);
      for (; i + 16 <= size; i += 16) bits |= packed(x + first + i) << i;
      for (; i < size; ++i) bits |= uint64_t{x[first + i]} << i;
      // Eight at a time, of which later ones write over the spare, so that few branches are missed.
      int* next = rows + count;
      count += __builtin_popcountll(bits);
      do {
        UNROLLED for (int k = 0; k < 8; ++k, bits &= bits - 1) {
          *next++ = first + __builtin_ctzll(bits | uint64_t{1} << 63);
        }
      } while (bits);
    }
    return count;
  }

  template <int kWidth, class Visit>
  INLINED void strip(Index column, const int* rows, Index count, Visit visit) const {
    Floats registers[kWidth / kLanes];
    const Index step = step_;
    visit(column, registers, [&](auto use) {
      for (Index k = 0; k < count; ++k) {
        const Index row = rows[k] * step + column;
        UNROLLED for (int v = 0; v < kWidth / kLanes; ++v) use(row + v * kLanes, v);
      }
    });
  }

  // For each strip of columns that fits in registers.
  template <class Visit>
  INLINED void for_strips(const bool* x, Visit visit) const {
    int rows[kAtOnce + 8];
    for (Index begin = 0; begin < size_; begin += kAtOnce) {
      Index count = find(x, begin, std::min(begin + kAtOnce, size_), rows), column = 0;
      for (; column + 64 <= width_; column += 64) strip<64>(column, rows, count, visit);
      for (; column < width_; column += kWidest) strip<kWidest>(column, rows, count, visit);
    }
  }

  const Index size_, width_, step_;
};
