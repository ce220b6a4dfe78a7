add_vector_kernels(BF16_DOT product.cc)
target_sources(trueattn_objects PRIVATE factor_reader.cc plan.cc)
