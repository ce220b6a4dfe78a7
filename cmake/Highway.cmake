# Defines trueattn_highway: the headers of an installed Highway that is new enough, else of the
# pinned release from GitHub, else of conda-forge's package. Nothing of it is linked.
set(highway_version 1.4.0)
set(highway_home ${PROJECT_BINARY_DIR}/highway)

function(highway_from_github)
  set(archive ${highway_home}/release.tar.gz)
  file(DOWNLOAD https://github.com/google/highway/archive/refs/tags/${highway_version}.tar.gz
       ${archive} STATUS status TIMEOUT 120 INACTIVITY_TIMEOUT 15 TLS_VERIFY ON)
  list(GET status 0 failed)
  if(NOT failed)
    file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${highway_home} PATTERNS "*/hwy/*")
    file(RENAME ${highway_home}/highway-${highway_version} ${highway_home}/include)
  endif()
endfunction()

function(highway_from_conda_forge)
  find_program(MICROMAMBA micromamba)
  if(MICROMAMBA)
    execute_process(COMMAND ${MICROMAMBA} create --quiet --yes --no-deps --prefix ${highway_home}/conda
                            --override-channels --channel conda-forge libhwy=${highway_version})
  endif()
  if(EXISTS ${highway_home}/conda/include/hwy/highway.h)
    file(COPY ${highway_home}/conda/include DESTINATION ${highway_home})
  endif()
endfunction()

find_package(hwy ${highway_version} CONFIG QUIET)
if(hwy_FOUND)
  get_target_property(highway_include hwy::hwy INTERFACE_INCLUDE_DIRECTORIES)
else()
  set(highway_include ${highway_home}/include)
  if(NOT EXISTS ${highway_include}/hwy/highway.h)
    highway_from_github()
  endif()
  if(NOT EXISTS ${highway_include}/hwy/highway.h)
    highway_from_conda_forge()
  endif()
  if(NOT EXISTS ${highway_include}/hwy/highway.h)
    message(FATAL_ERROR "Highway ${highway_version} is not installed, GitHub is out of reach and "
                        "micromamba did not supply it. Install it and set CMAKE_PREFIX_PATH.")
  endif()
endif()

add_library(trueattn_highway INTERFACE)
target_include_directories(trueattn_highway SYSTEM INTERFACE ${highway_include})
# Each further target would cost compile time and size for no speed; src/cpu/dispatch.h lists these.
set(highway_targets "HWY_AVX2|HWY_SSE2|HWY_NEON_WITHOUT_AES|HWY_EMU128|HWY_SCALAR")
if(TRUEATTN_SANITIZE)
  # A sanitized build is slow to compile and runs only here, so it skips what this machine lacks.
  file(STRINGS /proc/cpuinfo has_avx512 REGEX avx512f LIMIT_COUNT 1)
endif()
if(NOT TRUEATTN_SANITIZE OR has_avx512)
  string(PREPEND highway_targets "HWY_AVX3_ZEN4|HWY_AVX3|")
endif()
target_compile_definitions(trueattn_highway INTERFACE HWY_HEADER_ONLY
                           "HWY_DISABLED_TARGETS=(~(${highway_targets}))")
