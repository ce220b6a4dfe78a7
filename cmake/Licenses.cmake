# Puts into a wheel the licence texts of all that it bundles or compiles in, as this build's
# packages have them. tests/wheel/check.py refuses a release that lacks one.
set(licenses_folder ${SKBUILD_METADATA_DIR}/licenses/third-party)

# install_license(NAME PATTERN...): the first file that a pattern finds.
function(install_license name)
  foreach(pattern IN LISTS ARGN)
    file(GLOB found LIST_DIRECTORIES false ${pattern})
    if(found)
      list(GET found 0 text)
      file(REAL_PATH ${text} text)
      install(FILES ${text} DESTINATION ${licenses_folder} RENAME ${name}.txt COMPONENT python)
      return()
    endif()
  endforeach()
  message(WARNING "No licence text for ${name} was found: do not pass this wheel on.")
endfunction()

install_license(nanobind ${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE*)
install_license(xla ${jaxlib_directory}-*.dist-info/licenses/LICENSE*)

# nanobind's hash map has its licence in its first comment only.
file(READ ${nanobind_DIR}/../ext/robin_map/include/tsl/robin_map.h header LIMIT 4096)
string(FIND "${header}" "*/" end)
string(SUBSTRING "${header}" 0 ${end} comment)
string(REGEX REPLACE "(^/\\*| )\\* ?" "" comment "${comment}")
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/robin-map.txt "${comment}")
install_license(robin-map ${CMAKE_CURRENT_BINARY_DIR}/robin-map.txt)

# Conda leaves a package's licence where it unpacked it.
set(highway_prefix ${highway_include}/..)
file(GLOB conda_record ${highway_prefix}/conda-meta/libhwy-*.json)
if(conda_record)
  file(READ ${conda_record} record)
  string(JSON unpacked GET "${record}" extracted_package_dir)
  install_license(highway ${unpacked}/info/licenses/LICENSE)
else()
  install_license(highway ${highway_include}/LICENSE ${highway_prefix}/share/licenses/highway/LICENSE*
                  ${highway_prefix}/share/doc/libhwy-dev/copyright)
endif()

get_filename_component(compiler_prefix ${CMAKE_CXX_COMPILER}/../.. ABSOLUTE)
if("gomp" IN_LIST OpenMP_CXX_LIB_NAMES)
  # For libgomp, and for libstdc++ and libgcc where they are linked statically.
  install_license(gcc-runtime-exception ${compiler_prefix}/share/licenses/gcc*/RUNTIME.LIBRARY.EXCEPTION
                  /usr/share/licenses/libgcc/COPYING.RUNTIME /usr/share/doc/libgomp1/copyright)
  install_license(gcc-runtime-gpl-3 /usr/share/licenses/libgcc/COPYING3 /usr/share/common-licenses/GPL-3
                  ${compiler_prefix}/share/man/man7/gpl.7)
else()
  install_license(llvm-openmp /usr/share/licenses/libomp/LICENSE* /usr/share/doc/libomp5*/copyright)
endif()
