# add_vector_kernels([BF16_DOT] [SCHEDULE] SOURCE...): sources that Highway compiles once for each
# instruction set of src/cpu/dispatch.h. Further sets would cost compile time and gain no speed.
#   BF16_DOT  also for the set with bfloat16 dot products
#   SCHEDULE  interleave the chains of neighbouring vectors, which GCC leaves apart on x86
set(general_targets "HWY_AVX2|HWY_SSE2|HWY_NEON_WITHOUT_AES")
set(bf16_dot_targets "HWY_NEON_BF16")
if(TRUEATTN_SANITIZE)
  # A sanitized build is slow to compile and runs only here, so it skips what this machine lacks.
  file(STRINGS /proc/cpuinfo has_avx512 REGEX avx512f LIMIT_COUNT 1)
endif()
if(NOT TRUEATTN_SANITIZE OR has_avx512)
  string(APPEND general_targets "|HWY_AVX3")
  string(APPEND bf16_dot_targets "|HWY_AVX3_ZEN4")
endif()

function(add_vector_kernels)
  cmake_parse_arguments(PARSE_ARGV 0 with "BF16_DOT;SCHEDULE" "" "")
  set(targets ${general_targets})
  if(with_BF16_DOT)
    string(APPEND targets "|${bf16_dot_targets}")
  endif()
  # These are vectorised by hand: -O3 would only double their size and their compile time.
  set(options $<$<CONFIG:Release>:-O2>)
  # The copies need a known baseline, whatever -march is in CXXFLAGS.
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND options -march=x86-64)
  else()
    list(APPEND options -march=armv8-a)
  endif()
  if(with_SCHEDULE AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    list(APPEND options $<$<CONFIG:Release>:-fschedule-insns> $<$<CONFIG:Release>:-fsched-pressure>)
  elseif(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    # On Arm, GCC's early pass hoists loads until the register blocks spill.
    list(APPEND options -fno-schedule-insns)
  endif()
  target_sources(trueattn_objects PRIVATE ${with_UNPARSED_ARGUMENTS})
  set_source_files_properties(${with_UNPARSED_ARGUMENTS} TARGET_DIRECTORY trueattn_objects PROPERTIES
    COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(~(${targets}))" COMPILE_OPTIONS "${options}")
endfunction()
