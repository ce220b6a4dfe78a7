# The time goes into kernels and the reference, so the tests themselves are built for a short compile.
add_compile_options(-O0)

add_library(trueattn_cuda_test_support STATIC support/attention_check.cc support/cuda_device.cc)
target_include_directories(trueattn_cuda_test_support PUBLIC .)
target_link_libraries(trueattn_cuda_test_support PUBLIC trueattn_test_support trueattn_emulator)
target_compile_definitions(trueattn_cuda_test_support
                           PUBLIC TRUEATTN_STAND_IN="$<TARGET_FILE:trueattn_stand_in>")
add_dependencies(trueattn_cuda_test_support trueattn_stand_in)

add_library(trueattn_cuda_test_main STATIC support/main.cc)
target_link_libraries(trueattn_cuda_test_main PUBLIC trueattn_cuda_test_support GTest::gmock)

# The programs that can run on a real GPU, which go into gpu-tests.
add_custom_target(gpu_tests)

# trueattn_add_cuda_test(NAME SOURCES... [SHARDS n] [EMULATOR_ONLY]) registers NAME, which runs on the
# emulator, and NAME.gpu, which has the label gpu and skips if there is none.
function(trueattn_add_cuda_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg EMULATOR_ONLY SHARDS "")
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE trueattn_cuda_test_main)
  if(arg_SHARDS)
    trueattn_add_shards(${name} ${arg_SHARDS} emulator ${name})
  else()
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES LABELS emulator)
  endif()
  if(NOT arg_EMULATOR_ONLY)
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/gpu-tests)
    add_dependencies(gpu_tests ${name})
    add_test(NAME ${name}.gpu COMMAND ${name} --on-gpu)
    set_tests_properties(${name}.gpu PROPERTIES LABELS gpu SKIP_RETURN_CODE 77)
  endif()
endfunction()

add_executable(compile_check compile_check/demands.cc compile_check/main.cc
                             compile_check/variants.cc compile_check/workloads.cc)
target_compile_definitions(compile_check PRIVATE TRUEATTN_CUDA_TESTS="${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(compile_check PRIVATE trueattn_cuda_test_support)
target_compile_options(compile_check PRIVATE -O1)

trueattn_add_cuda_test(ptx_test ptx_test.cc)
trueattn_add_cuda_test(emulator_test emulator_test.cc EMULATOR_ONLY)
trueattn_add_cuda_test(runtime_test runtime_test.cc)
trueattn_add_cuda_test(mutation_test mutation_test.cc EMULATOR_ONLY)
trueattn_add_cuda_test(loading_test loading_test.cc cache_test.cc tuning_test.cc EMULATOR_ONLY)

set(toolkits $ENV{CUDA_HOME} /usr/local/cuda)
find_path(TRUEATTN_CUDA_HEADERS cuda.h HINTS ${toolkits} PATH_SUFFIXES include)
find_file(TRUEATTN_DRIVER_STUB stubs/libcuda.so HINTS ${toolkits} PATH_SUFFIXES lib64 lib)
if(TRUEATTN_CUDA_HEADERS AND TRUEATTN_DRIVER_STUB)
  add_executable(toolkit_test toolkit_test.cc)
  target_include_directories(toolkit_test SYSTEM PRIVATE ${TRUEATTN_CUDA_HEADERS})
  target_compile_definitions(toolkit_test PRIVATE TRUEATTN_DRIVER_STUB="${TRUEATTN_DRIVER_STUB}")
  target_link_libraries(toolkit_test PRIVATE trueattn_cuda_runtime GTest::gmock_main)
  add_test(NAME toolkit_test COMMAND toolkit_test)
else()
  message(STATUS "No CUDA toolkit was found, so toolkit_test is left out")
endif()
trueattn_add_cuda_test(attention_cuda_test attention/random_test.cc attention/scratch_test.cc
                       attention/shapes_test.cc SHARDS 2)
trueattn_add_cuda_test(functions_cuda_test attention/functions_test.cc SHARDS 2)
trueattn_add_cuda_test(tangents_cuda_test attention/tangents_test.cc SHARDS 2)
add_subdirectory(hopper)
