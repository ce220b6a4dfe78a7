if(CMAKE_CROSSCOMPILING)
  set(TRUEATTN_GTEST_SOURCE /usr/src/googletest CACHE PATH "GoogleTest's source")
  add_subdirectory(${TRUEATTN_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest REQUIRED)
endif()

# trueattn_add_shards(NAME COUNT LABEL COMMAND...) registers the parts of a GoogleTest program as
# NAME.1 and so on, which can run side by side.
function(trueattn_add_shards name count label)
  foreach(shard RANGE 1 ${count})
    math(EXPR index "${shard} - 1")
    add_test(NAME ${name}.${shard} COMMAND ${ARGN})
    set_tests_properties(${name}.${shard} PROPERTIES LABELS ${label} ENVIRONMENT
                         "GTEST_TOTAL_SHARDS=${count};GTEST_SHARD_INDEX=${index}")
  endforeach()
endfunction()

# The oracles take most of a test's time, and are not what the sanitizers are there to check.
function(trueattn_leave_unsanitized target)
  if(TRUEATTN_SANITIZE)
    target_compile_options(${target} PRIVATE -fno-sanitize=all -O2 -fno-omit-frame-pointer)
  endif()
endfunction()

add_subdirectory(core)
add_subdirectory(released)
# The emulator's fibers and matrix instructions are written for x86-64 with AVX2, and it makes its
# own checks of memory.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT TRUEATTN_SANITIZE)
  add_subdirectory(emulator)
  add_subdirectory(cuda)
endif()
add_subdirectory(layers)
