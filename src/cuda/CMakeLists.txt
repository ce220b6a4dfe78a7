file(GLOB_RECURSE embedded RELATIVE ${PROJECT_SOURCE_DIR}/src CONFIGURE_DEPENDS
     ${PROJECT_SOURCE_DIR}/src/formulas/* kernels/*)
list(FILTER embedded INCLUDE REGEX "\\.(h|cuh|inl)$")
list(JOIN embedded "," embedded_names)
list(TRANSFORM embedded PREPEND ${PROJECT_SOURCE_DIR}/src/)
add_custom_command(
  OUTPUT embedded_files.cc
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src -DFILES=${embedded_names}
          -DOUTPUT=embedded_files.cc -P ${CMAKE_CURRENT_SOURCE_DIR}/runtime/embed.cmake
  DEPENDS ${embedded} runtime/embed.cmake
  COMMENT "Embedding the kernels' source"
  VERBATIM
)

# A library of its own, so that tests can reach what the C ABI hides.
add_library(trueattn_cuda_runtime STATIC
  ${CMAKE_CURRENT_BINARY_DIR}/embedded_files.cc
  runtime/device.cc
  runtime/disk_cache.cc
  runtime/driver.cc
  runtime/gpu.cc
  runtime/kernel.cc
  runtime/kernel_sources.cc
  runtime/nvrtc.cc
  runtime/nvrtc_search.cc
  runtime/program.cc
  runtime/shared_library.cc
  runtime/stream.cc
  runtime/tuning.cc
)
target_include_directories(trueattn_cuda_runtime PUBLIC ${PROJECT_SOURCE_DIR}/include
                                                        ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(trueattn_cuda_runtime PUBLIC ${CMAKE_DL_LIBS} Threads::Threads)
target_link_libraries(trueattn_objects PUBLIC trueattn_cuda_runtime)

add_subdirectory(plans)
