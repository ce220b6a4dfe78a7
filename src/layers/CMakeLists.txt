target_sources(trueattn_objects PRIVATE api.cc axes.cc linear.cc plan.cc pool.cc row_layers.cc)
