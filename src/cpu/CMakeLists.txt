target_sources(trueattn_objects PRIVATE
  attention/backward.cc
  attention/forward.cc
  attention/gradient_sums.cc
  attention/key_tile.cc
  attention/passes.cc
  backend.cc
  dispatch.cc
  huge_pages.cc
  threads.cc
)
