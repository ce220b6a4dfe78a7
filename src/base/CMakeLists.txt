target_sources(trueattn_objects PRIVATE arguments.cc call_counts.cc context.cc error.cc)
