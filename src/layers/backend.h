// What the layers ask of a back end. Problems arrive validated, with at least one row or plane.
#pragma once

#include "base/context.h"
#include "formulas/layers/product.h"
#include "formulas/layers/rows.h"
#include "formulas/layers/windows.h"

namespace trueattn::layers {

struct Cuts {
  int chunk_length;
  i64 least_chunks_per_part;
};

struct Backend {
  // May also turn the problem `across`. Depends on neither addresses nor the thread count.
  Cuts (*cut_rows)(RowProblem&);
  void (*run_rows)(const RowProblem&, Phase, const Context&);
  void (*run_pool)(const PoolProblem&, const Context&);
  // Takes the problem's scratch from the workspace.
  void (*reserve_product)(ProductProblem&, const Context&, Workspace&);
  void (*run_product)(const ProductProblem&, const Context&);
};

const Backend& cpu_backend();
const Backend& cuda_backend();

}  // namespace trueattn::layers
