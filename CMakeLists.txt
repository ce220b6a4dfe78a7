cmake_minimum_required(VERSION 3.24)
project(trueattn VERSION 0.1.0 LANGUAGES C CXX)

if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|aarch64")
  message(FATAL_ERROR "The processor is ${CMAKE_SYSTEM_PROCESSOR}; trueattn needs x86-64 or AArch64.")
endif()

option(TRUEATTN_BUILD_PYTHON "Build the Python extension module" OFF)
option(TRUEATTN_BUILD_TESTS "Build the C++ tests" OFF)
option(TRUEATTN_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra)
if(TRUEATTN_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
  # Inline checks in the unrolled kernels would take many minutes to compile.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0>
                      -fno-sanitize-address-use-after-scope -fno-sanitize=null,object-size)
  # So that the kernels for bfloat16 dot products are tested on machines without them.
  add_compile_definitions(TRUEATTN_EMULATE_BF16_DOT)
  add_link_options(-fsanitize=address,undefined)
endif()

include(GNUInstallDirs)
include(cmake/Highway.cmake)
include(cmake/VectorKernels.cmake)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)

add_library(trueattn_objects OBJECT)
target_include_directories(trueattn_objects PUBLIC include src)
target_link_libraries(trueattn_objects PUBLIC trueattn_highway OpenMP::OpenMP_CXX Threads::Threads)
# Forward and backward must round each score alike, so only the kernels may choose what is fused.
target_compile_options(trueattn_objects PRIVATE -ffp-contract=off)
# GCC 12 may address two arrays in a loop from a null base, take that for a null access, and drop
# every call of the function.
target_compile_options(trueattn_objects PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-delete-null-pointer-checks>)
add_subdirectory(src/cpu)
add_subdirectory(src/cpu/functions)
add_subdirectory(src/cpu/linear)
add_subdirectory(src/attention)
add_subdirectory(src/base)
add_subdirectory(src/cuda)
add_subdirectory(src/functions)
add_subdirectory(src/layers)

add_library(trueattn SHARED)
add_library(trueattn::trueattn ALIAS trueattn)
# Structs only grow, so the SOVERSION stays as it is.
set_target_properties(trueattn PROPERTIES SOVERSION 0)
target_link_libraries(trueattn PRIVATE trueattn_objects)
target_include_directories(trueattn INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                              $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

if(TRUEATTN_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(NOT SKBUILD)
  include(cmake/Install.cmake)
endif()
if(TRUEATTN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
