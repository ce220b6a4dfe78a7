// The host's check of the starts, the lengths and the page table: what only their values can show.
#pragma once

#include <span>

#include "formulas/attention/problem.h"

namespace trueattn {

// Throws an error that names the first fault.
void check_indices(const Problem& p);

// Sets each entry's flag in `faulty` and, in a packed call, its sequence. A fault throws unless
// the call asks for NaN.
void read_entries(const Problem& p, std::span<Sequence> sequences, std::span<bool> faulty);

}  // namespace trueattn
