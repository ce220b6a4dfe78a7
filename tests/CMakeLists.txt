find_package(GTest REQUIRED)
add_subdirectory(core)
# The emulator's fibers and matrix instructions are written for x86-64 with AVX2, and it makes its
# own checks of memory.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT TRUEATTN_SANITIZE)
  add_subdirectory(emulator)
  add_subdirectory(cuda)
endif()
add_subdirectory(layers)
