add_vector_kernels(instructions.cc)
target_sources(trueattn_objects PRIVATE bounds.cc functions.cc machine.cc sum_cache.cc)
