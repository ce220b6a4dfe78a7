target_sources(trueattn_objects PRIVATE api.cc extents.cc operand_reader.cc validate.cc)
