target_sources(trueattn_objects PRIVATE api.cc extents.cc indices.cc operand_reader.cc validate.cc)
