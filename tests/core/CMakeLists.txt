add_library(trueattn_test_support STATIC
  support/array.cc
  support/cases.cc
  support/compare.cc
  support/reference.cc
  support/run.cc
  support/traps.cc
)
target_include_directories(trueattn_test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(trueattn_test_support PUBLIC trueattn GTest::gtest)

add_executable(core_tests attention_test.cc)
target_link_libraries(core_tests PRIVATE trueattn_test_support GTest::gtest_main)
add_test(NAME core COMMAND core_tests --gtest_brief=1)
