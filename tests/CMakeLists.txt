if(CMAKE_CROSSCOMPILING)
  set(TRUEATTN_GTEST_SOURCE /usr/src/googletest CACHE PATH "GoogleTest's source")
  add_subdirectory(${TRUEATTN_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest REQUIRED)
endif()
add_subdirectory(core)
# The emulator's fibers and matrix instructions are written for x86-64 with AVX2, and it makes its
# own checks of memory.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT TRUEATTN_SANITIZE)
  add_subdirectory(emulator)
  add_subdirectory(cuda)
endif()
add_subdirectory(layers)
