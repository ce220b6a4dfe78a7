// Lays a padded batch out as packed sequences or in pages, which must not change its results.
#pragma once

#include "support/reference.h"

namespace trueattn::testing {

// Sets the lengths of a batch of one axis.
Case with_lengths(Case problem, const std::vector<double>& q_lengths,
                  const std::vector<double>& kv_lengths);
// Draws those that the problem lacks.
Case with_random_lengths(Case problem, Random& random);

// The last batch axis becomes the sequences. The problem has lengths. Tokens outside any sequence
// hold NaN. With a `page_size` the keys are paged instead.
Case packed(Case problem, Random& random, int64_t page_size = 0);

// Pages come in any order. Unused slots hold NaN, and unused table entries no page.
Case paged(Case problem, Random& random, int64_t page_size);

// The exact results of a packed or paged problem, from those of its padded one.
Reference laid_out_like(const Case& problem, Reference padded);

}  // namespace trueattn::testing
