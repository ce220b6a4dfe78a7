# The slowest to compile comes first, so that the others fill the remaining cores meanwhile.
add_vector_kernels(SCHEDULE layers/rows.cc layers/pool.cc layers/tiles.cc)
add_vector_kernels(BF16_DOT attention/backward.cc attention/few_rows.cc attention/forward.cc
                   attention/tangent.cc matmul/matmul.cc)
add_vector_kernels(attention/passes.cc)
target_sources(trueattn_objects PRIVATE
  attention/backend.cc
  attention/backward_schedule.cc
  attention/entries.cc
  attention/forward_schedule.cc
  attention/gradient_sums.cc
  attention/key_tile.cc
  attention/segments.cc
  attention/tile_mask.cc
  dispatch.cc
  huge_pages.cc
  layers/backend.cc
  matmul/prefetch_queue.cc
  threads.cc
)
