find_package(GTest REQUIRED)
add_subdirectory(core)
# The emulator's fibers and matrix instructions are written for x86-64 with AVX2.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_subdirectory(emulator)
  add_subdirectory(cuda)
endif()
