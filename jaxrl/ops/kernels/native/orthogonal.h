// The modified method of Gram and Schmidt, which gives QR's first factor where R's diagonal is > 0.
#pragma once

#include <cmath>
#include <vector>

#include "product.h"

// Of `[rows, columns]`. Entry (i, j) of the result goes to `to[i * down + j * across]`.
inline void orthonormalize(Index rows, Index columns, const float* from, float gain, float* to,
                           Index down, Index across) {
  std::vector<double> all(from, from + rows * columns), products(columns);
  for (Index j = 0; j < columns; ++j) {
    std::fill(products.begin(), products.end(), 0.);
    for (double* row = all.data(); row < all.data() + all.size(); row += columns) {
      for (Index k = j; k < columns; ++k) products[k] += row[j] * row[k];
    }
    const double inverse = products[j] > 0 ? 1 / products[j] : 0, scale = gain * std::sqrt(inverse);
    for (Index i = 0; i < rows; ++i) {
      double* row = all.data() + i * columns;
      const double share = row[j] * inverse;
      for (Index k = j + 1; k < columns; ++k) row[k] -= share * products[k];
      to[i * down + j * across] = row[j] * scale;
    }
  }
}
