# trueattn._native. A plain CMake build puts it in python/trueattn, ready for PYTHONPATH=python.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# The stable ABI takes effect in a wheel for Python 3.12 or later.
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  binding/attention.cc
  binding/call.cc
  binding/layers.cc
  binding/module.cc
  binding/plain_tensors.cc
  binding/shortcut.cc
  binding/xla/handlers.cc)
target_compile_features(_native PRIVATE cxx_std_20)
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR}/src)  # For the operand table.
target_link_libraries(_native PRIVATE trueattn ${CMAKE_DL_LIBS})

# The XLA handlers need jaxlib's headers, and link none of it.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(*u.find_spec('jaxlib').submodule_search_locations)"
  OUTPUT_VARIABLE jaxlib_directory OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${jaxlib_directory}/include/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "XLA's FFI headers are missing: install jaxlib for ${Python_EXECUTABLE}")
endif()
target_include_directories(_native SYSTEM PRIVATE "${jaxlib_directory}/include")

if(NOT SKBUILD)
  set(TRUEATTN_MODULE_FOLDER "${CMAKE_CURRENT_SOURCE_DIR}/trueattn" CACHE PATH "Where _native goes")
  set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${TRUEATTN_MODULE_FOLDER}")
  return()
endif()

set_target_properties(trueattn PROPERTIES INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH OFF)
set_target_properties(_native PROPERTIES
  INSTALL_RPATH "$ORIGIN/lib" INSTALL_RPATH_USE_LINK_PATH OFF)
install(TARGETS _native LIBRARY DESTINATION trueattn COMPONENT python)
install(TARGETS trueattn LIBRARY DESTINATION trueattn/lib COMPONENT python NAMELINK_SKIP)

# The OpenMP runtime keeps its soname, so the loader shares one copy with PyTorch.
list(GET OpenMP_CXX_LIBRARIES 0 openmp)
if("gomp" IN_LIST OpenMP_CXX_LIB_NAMES)
  # In Red Hat's toolsets, libgomp.so is a linker script.
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libgomp.so.1
                  OUTPUT_VARIABLE openmp OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
file(REAL_PATH ${openmp} openmp)
execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${openmp} OUTPUT_VARIABLE headers COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCH "SONAME +([^\n]+)" _ "${headers}")
install(FILES ${openmp} DESTINATION trueattn/lib RENAME ${CMAKE_MATCH_1} COMPONENT python)

include(../cmake/Licenses.cmake)
