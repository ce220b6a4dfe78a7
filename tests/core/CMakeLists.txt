add_library(trueattn_test_support STATIC
  support/array.cc
  support/cases.cc
  support/compare.cc
  support/function_reference.cc
  support/random_functions.cc
  support/reference.cc
  support/run.cc
  support/sequence_traps.cc
  support/sequences.cc
  support/tangents.cc
  support/traps.cc
)
target_include_directories(trueattn_test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(trueattn_test_support PUBLIC trueattn GTest::gmock)
trueattn_leave_unsanitized(trueattn_test_support)

add_executable(core_tests attention_test.cc bad_input_test.cc dropout_test.cc functions_test.cc
                          process_test.cc score_policy_test.cc)
target_link_libraries(core_tests PRIVATE trueattn_test_support GTest::gmock_main)
if(NOT TRUEATTN_SANITIZE)
  target_compile_options(core_tests PRIVATE -O0)  # Compiling them takes longer than running them.
endif()
if(NOT TRUEATTN_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  add_test(NAME install COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR}
           -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/c -P ${CMAKE_CURRENT_SOURCE_DIR}/install_test.cmake)
endif()
trueattn_add_shards(core 4 cpu core_tests --gtest_brief=1)
