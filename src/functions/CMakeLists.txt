target_sources(trueattn_objects PRIVATE
  derivative.cc
  graph.cc
  linear_form.cc
  lowering.cc
  plan.cc
  ranges.cc
  validate.cc
)
