target_sources(trueattn_objects PRIVATE kernels.cc shapes.cc tensor_maps.cc)
