add_library(trueattn_test_support STATIC
  support/array.cc
  support/cases.cc
  support/compare.cc
  support/reference.cc
  support/run.cc
)
target_include_directories(trueattn_test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(trueattn_test_support PUBLIC trueattn GTest::gtest)
