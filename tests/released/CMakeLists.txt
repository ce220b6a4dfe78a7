add_executable(released_tests program_test.cc)
# Ahead of today's headers, which the library's target brings.
target_include_directories(released_tests BEFORE PRIVATE include)
target_link_libraries(released_tests PRIVATE trueattn GTest::gtest_main)
add_test(NAME released COMMAND released_tests --gtest_brief=1)
