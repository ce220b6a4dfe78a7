# The emulated machine, which kernels call and tests steer.
add_library(trueattn_emulator SHARED
  barriers.cc
  control.cc
  copies.cc
  device_memory.cc
  fiber.cc
  global_races.cc
  hopper/bulk.cc
  hopper/proxy.cc
  hopper/tensor_map.cc
  hopper/warpgroup.cc
  host_compiler.cc
  launch.cc
  math.cc
  matrix.cc
  shared_memory.cc
  shell.cc
  signals.cc
  warp.cc
)
target_include_directories(trueattn_emulator PUBLIC .)
target_link_libraries(trueattn_emulator PUBLIC trueattn_cuda_runtime)
target_compile_options(trueattn_emulator PRIVATE -O2 -march=x86-64-v3 -fno-omit-frame-pointer
                       -fno-semantic-interposition -fno-sanitize=all)
target_link_options(trueattn_emulator PRIVATE LINKER:-Bsymbolic-functions)
set_source_files_properties(host_compiler.cc PROPERTIES COMPILE_DEFINITIONS
  "TRUEATTN_HOST_COMPILER=\"${CMAKE_CXX_COMPILER}\";\
TRUEATTN_EMULATOR_SOURCES=\"${CMAKE_CURRENT_SOURCE_DIR}\";\
TRUEATTN_EMULATOR_BINARIES=\"${CMAKE_CURRENT_BINARY_DIR}/kernels\"")

# What the runtime opens in place of libcuda and libnvrtc. Nothing links to it, so on a real GPU its
# symbols hide none of the driver's.
add_library(trueattn_stand_in MODULE
  stand_in/contexts.cc
  stand_in/modules.cc
  stand_in/nvrtc.cc
  stand_in/streams.cc
)
target_link_libraries(trueattn_stand_in PRIVATE trueattn_emulator)
set_target_properties(trueattn_emulator trueattn_stand_in PROPERTIES CXX_VISIBILITY_PRESET default)
