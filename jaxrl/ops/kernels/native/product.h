// A matrix product that finds its rows by offsets, so that patches of an image need no copy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRowsAtOnce = 12;
#elif defined(__AVX__)
constexpr int kLanes = 8, kRowsAtOnce = 6;
#else
constexpr int kLanes = 4, kRowsAtOnce = 6;
#endif
constexpr int kWidest = 16;  // Widths are multiples of this, on every processor.

#define UNROLLED _Pragma("GCC unroll 36")
#define INLINED inline __attribute__((always_inline))

using Index = std::ptrdiff_t;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int Ints __attribute__((vector_size(4 * kLanes)));

// A vector at any address. Never pass one on by `auto&`, which forgets that it is not aligned.
typedef float Stored __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
INLINED Stored& at(float* address) { return *reinterpret_cast<Stored*>(address); }
INLINED Floats at(const float* address) { return *reinterpret_cast<const Stored*>(address); }

constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return divide_up(a, b) * b; }

// Floats that start on a cache line, and are not cleared. glibc's own aligned blocks leave slivers
// of the heap, which slow every later call.
class Scratch {
 public:
  explicit Scratch(Index size) : data_(new char[4 * size + kLine]) {}
  operator float*() const {
    char* start = data_.get();
    return reinterpret_cast<float*>(start + -reinterpret_cast<std::uintptr_t>(start) % kLine);
  }

 private:
  static constexpr std::uintptr_t kLine = 64;
  std::unique_ptr<char[]> data_;
};

struct Matrix {
  float* data;
  Index step;  // between rows
  float* operator[](Index row) const { return data + row * step; }
};

// `to = fromᵀ`, for a `from` of these sizes.
inline void transpose(Index rows, Index columns, Matrix from, Matrix to) {
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
  const Index whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (Index j = 0; j < whole_columns; j += 4) {
    for (Index i = 0; i < whole_rows; i += 4) {
      Four v[4];
      UNROLLED for (int k = 0; k < 4; ++k) v[k] = *reinterpret_cast<Four*>(from[i + k] + j);
      UNROLLED for (int round = 0; round < 2; ++round) {  // of interleaving the two halves
        const Four a = v[0], b = v[1], c = v[2], d = v[3];
        v[0] = Four{a[0], c[0], a[1], c[1]}, v[1] = Four{a[2], c[2], a[3], c[3]};
        v[2] = Four{b[0], d[0], b[1], d[1]}, v[3] = Four{b[2], d[2], b[3], d[3]};
      }
      UNROLLED for (int k = 0; k < 4; ++k) *reinterpret_cast<Four*>(to[j + k] + i) = v[k];
    }
  }
  for (Index i = whole_columns < columns ? 0 : whole_rows; i < rows; ++i) {
    for (Index j = i < whole_rows ? whole_columns : 0; j < columns; ++j) to[j][i] = from[i][j];
  }
}

// Offsets are either one of these or an array.
struct Every {
  Index step;
  Index operator[](Index i) const { return i * step; }
};

// Entry (i, j) is `data[row[i] + column[j]]`.
template <class Row, class Column>
struct Scattered {
  const float* data;
  Row row;
  Column column;
};
template <class Row, class Column>
Scattered(const float*, Row, Column) -> Scattered<Row, Column>;

// Entry (i, j) is `data[row[i] + j]`. Rows may overlap.
template <class Row>
struct Rows {
  float* data;
  Row row;
};
template <class Row>
Rows(float*, Row) -> Rows<Row>;

struct Sizes {
  Index rows, depth, width;
};

// The sums of these rows and columns stay in registers.
template <bool kAdds, int kRows, int kVectors, class A, class C>
INLINED void product_block(Index i, Index j, Index depth, A a, const float* b, Index b_step, C c) {
  Floats sums[kRows][kVectors] = {};
  const float* rows[kRows];
  UNROLLED for (int r = 0; r < kRows; ++r) rows[r] = a.data + a.row[i + r];
  _Pragma("GCC unroll 2") for (Index k = 0; k < depth; ++k) {
    Floats right[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) right[v] = at(b + k * b_step + j + v * kLanes);
    UNROLLED for (int r = 0; r < kRows; ++r) {
      const float left = rows[r][a.column[k]];
      UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] += left * right[v];
    }
  }
  UNROLLED for (int r = 0; r < kRows; ++r) {
    float* row = c.data + c.row[i + r] + j;
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      at(row + v * kLanes) = kAdds ? at(row + v * kLanes) + sums[r][v] : sums[r][v];
    }
  }
}

template <bool kAdds, int kVectors, class A, class C>
INLINED void product_columns(Index j, Sizes n, A a, const float* b, Index b_step, C c) {
  Index i = 0;
  for (; i + kRowsAtOnce <= n.rows && i + 8 != n.rows; i += kRowsAtOnce) {
    product_block<kAdds, kRowsAtOnce, kVectors>(i, j, n.depth, a, b, b_step, c);
  }
  for (; i + 4 <= n.rows; i += 4) product_block<kAdds, 4, kVectors>(i, j, n.depth, a, b, b_step, c);
  for (; i < n.rows; ++i) product_block<kAdds, 1, kVectors>(i, j, n.depth, a, b, b_step, c);
}

// `c = a b`, or with `kAdds`, `c += a b`. Row k of `b` starts at `b + k * b_step`.
template <bool kAdds, class A, class C>
__attribute__((noinline)) void product(Sizes n, A a, const float* b, Index b_step, C c) {
  Index j = 0;
  for (; j + 2 * kLanes <= n.width; j += 2 * kLanes)
    product_columns<kAdds, 2>(j, n, a, b, b_step, c);
  if (kLanes == kWidest && j < n.width) product_columns<kAdds, 1>(j, n, a, b, b_step, c);
}
