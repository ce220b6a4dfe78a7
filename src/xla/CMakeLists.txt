# The XLA handlers go into trueattn._native. They need jaxlib's headers, and link none of it.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(*u.find_spec('jaxlib').submodule_search_locations)"
  OUTPUT_VARIABLE jaxlib_directory OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${jaxlib_directory}/include/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "XLA's FFI headers are missing: install jaxlib for ${Python_EXECUTABLE}")
endif()

target_sources(_native PRIVATE handlers.cc)
target_include_directories(_native SYSTEM PRIVATE "${jaxlib_directory}/include")
