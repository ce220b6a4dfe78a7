# A C struct's zero fields are its defaults.
add_compile_options(-O1 -Wno-missing-field-initializers)

add_library(trueattn_layer_cases STATIC support/layer_case.cc)
target_include_directories(trueattn_layer_cases PUBLIC .)
target_link_libraries(trueattn_layer_cases PUBLIC trueattn_test_support)

# One suite serves the CPU, the emulator and real GPUs.
add_library(trueattn_layer_suite OBJECT
  activation_test.cc
  invariance_test.cc
  linear_test.cc
  pool_test.cc
  rows_test.cc
  support/check.cc
  support/layer_reference.cc
)
target_link_libraries(trueattn_layer_suite PUBLIC trueattn_layer_cases)
trueattn_leave_unsanitized(trueattn_layer_suite)
set_source_files_properties(activation_test.cc cpu_test.cc gpu_test.cc invariance_test.cc
                            linear_test.cc pool_test.cc rows_test.cc PROPERTIES COMPILE_OPTIONS -O0)

add_executable(layers_cpu_test cpu_test.cc)
target_link_libraries(layers_cpu_test PRIVATE trueattn_layer_suite GTest::gmock GTest::gtest_main)
trueattn_add_shards(layers_cpu_test 4 cpu layers_cpu_test)

if(COMMAND trueattn_add_cuda_test)
  trueattn_add_cuda_test(layers_cuda_test gpu_test.cc SHARDS 2)
  target_link_libraries(layers_cuda_test PRIVATE trueattn_layer_suite)
  target_link_libraries(compile_check PRIVATE trueattn_layer_cases)
endif()
