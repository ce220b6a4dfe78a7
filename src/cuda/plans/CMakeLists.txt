target_sources(trueattn_objects PRIVATE
  attention/backend.cc
  attention/backward_plan.cc
  attention/d_q_accumulator.cc
  attention/hopper/kernels.cc
  attention/hopper/shapes.cc
  attention/hopper/tensor_maps.cc
  attention/layouts.cc
  attention/main_kernel.cc
  attention/options.cc
  attention/portable/kernels.cc
  attention/portable/shapes.cc
  attention/preparation.cc
  attention/slabs.cc
  attention/stored_scores.cc
  attention/sums.cc
  layers.cc
)
