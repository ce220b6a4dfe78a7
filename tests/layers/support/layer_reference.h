// The layers' formulas in float64, written for plainness, and the comparison with them.
#pragma once

#include "support/layer_case.h"

namespace trueattn::testing {

// A result may differ from `value` by one rounding to its type, after an error of a few units of
// the sum type's precision times `scale`. That is the size of the terms that the value comes from.
struct Exact {
  double value = 0, scale = 0;
};

// By the name of a result, in row-major order.
using Expected = std::map<std::string, std::vector<Exact>>;

Expected reference(const LayerCase& layer);

double unit_in_last_place(DType type, double value);

// Calls visit(first, second) for each way in which this program can run layers: each instruction
// set, or a GPU. The two differ in what must not change a bit: the thread count, or the schedule.
using Runner = std::function<Arrays(const LayerCase&)>;
void for_each_machine(const std::function<void(const Runner&, const Runner&)>& visit);
// The types worth the time that compiling kernels takes there, for tests that are not about types.
std::vector<DType> main_types();

// On every machine, runs the case twice and expects the same bits, the reference's values and no
// stray write. Then calls `inspect`, if it is given, with the results.
void check(const LayerCase& layer, const std::function<void(const Arrays&)>& inspect = {});
void check(const LayerCase& layer, const Expected& expected,
           const std::function<void(const Arrays&)>& inspect = {});

}  // namespace trueattn::testing
