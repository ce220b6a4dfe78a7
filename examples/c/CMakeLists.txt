cmake_minimum_required(VERSION 3.24)
project(attention_example LANGUAGES C)

find_package(trueattn 0.1 REQUIRED)
add_executable(attention attention.c)
target_link_libraries(attention PRIVATE trueattn::trueattn)
