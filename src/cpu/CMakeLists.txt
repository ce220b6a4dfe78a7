target_sources(trueattn_objects PRIVATE
  backend.cc
  dispatch.cc
  threads.cc
)
