# Defines trueattn_highway: the headers of an installed Highway that is new enough, else of the
# pinned release from GitHub, else of conda-forge's package. Nothing of it is linked.
set(highway_version 1.4.0)
# Of GitHub's archive, as conda-forge's recipe for libhwy has it.
set(highway_sha256 e72241ac9524bb653ae52ced768b508045d4438726a303f10181a38f764a453c)
set(highway_home ${PROJECT_BINARY_DIR}/highway)

function(highway_from_github)
  set(url https://github.com/google/highway/archive/refs/tags/${highway_version}.tar.gz)
  set(archive ${highway_home}/release.tar.gz)
  file(DOWNLOAD ${url} ${archive} STATUS status TIMEOUT 120 INACTIVITY_TIMEOUT 15 TLS_VERIFY ON)
  list(GET status 0 failed)
  if(failed)
    return()
  endif()
  file(SHA256 ${archive} sha256)
  if(NOT sha256 STREQUAL highway_sha256)
    message(FATAL_ERROR "${url} has the SHA-256 ${sha256}; expected ${highway_sha256}. "
                        "Install Highway ${highway_version} and set CMAKE_PREFIX_PATH.")
  endif()
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${highway_home} PATTERNS "*/hwy/*" "*/LICENSE")
  file(RENAME ${highway_home}/highway-${highway_version} ${highway_home}/include)
endfunction()

# micromamba checks the package against the channel's hash.
function(highway_from_conda_forge)
  find_program(MICROMAMBA micromamba)
  if(MICROMAMBA)
    execute_process(COMMAND ${MICROMAMBA} create --quiet --yes --no-deps --prefix ${highway_home}/conda
                            --override-channels --channel conda-forge libhwy=${highway_version})
  endif()
endfunction()

find_package(hwy ${highway_version} CONFIG QUIET)
if(hwy_FOUND)
  get_target_property(highway_include hwy::hwy INTERFACE_INCLUDE_DIRECTORIES)
else()
  set(highway_places ${highway_home}/include/hwy/highway.h ${highway_home}/conda/include/hwy/highway.h)
  foreach(source github conda_forge)
    file(GLOB highway_header ${highway_places})
    if(NOT highway_header)
      cmake_language(CALL highway_from_${source})
    endif()
  endforeach()
  file(GLOB highway_header ${highway_places})
  if(NOT highway_header)
    message(FATAL_ERROR "Highway ${highway_version} is not installed, GitHub is out of reach and "
                        "micromamba did not supply it. Install it and set CMAKE_PREFIX_PATH.")
  endif()
  list(GET highway_header 0 highway_header)
  get_filename_component(highway_include ${highway_header}/../.. ABSOLUTE)
endif()

add_library(trueattn_highway INTERFACE)
target_include_directories(trueattn_highway SYSTEM INTERFACE ${highway_include})
target_compile_definitions(trueattn_highway INTERFACE HWY_HEADER_ONLY)
