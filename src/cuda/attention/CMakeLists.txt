target_sources(trueattn_objects PRIVATE
  backend.cc
  backward_plan.cc
  chunking.cc
  layouts.cc
  main_kernel.cc
  options.cc
  portable.cc
  portable_shapes.cc
  preparation.cc
  query_sums.cc
  stored_scores.cc
  sums.cc
)
