// What the forward pass kept of a row, as later passes use it.
#pragma once

#include <cmath>

#include "cpu/line.h"

namespace trueattn::cpu {

template <class Real>
struct RowStatistics {
  Real shift, log_sum;  // A weight is exp(logit - shift - log_sum).
  bool has_logits;

  static RowStatistics of(const Line& row_stats) {
    const Real row_max = row_stats.get<Real>(0);
    const Real log_sum = row_stats.get<Real>(1);
    const bool has_max = row_max != -INFINITY;
    // NaN logits leave the maximum as it was, and show only in the sum.
    return {has_max ? row_max : 0, log_sum, has_max || std::isnan(log_sum)};
  }

  Real weight_of(Real logit) const { return std::exp((logit - shift) - log_sum); }
};

}  // namespace trueattn::cpu
