target_sources(trueattn_objects PRIVATE
  attention/backward.cc
  attention/forward.cc
  attention/gradient_sums.cc
  attention/key_tile.cc
  attention/matmul.cc
  attention/passes.cc
  backend.cc
  dispatch.cc
  huge_pages.cc
  threads.cc
)

# These are vectorised by hand: -O3 would only double their size and their compile time.
set_source_files_properties(attention/backward.cc attention/forward.cc attention/matmul.cc
  TARGET_DIRECTORY trueattn_objects PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
