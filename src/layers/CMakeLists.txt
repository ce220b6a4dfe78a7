target_sources(trueattn_objects PRIVATE
  api.cc
  axes.cc
  plan.cc
  pool.cc
  row_layers.cc
  ../cpu/layers/backend.cc
  ../cpu/layers/pool.cc
  ../cpu/layers/rows.cc
  ../cpu/layers/tiles.cc
  ../cuda/layers.cc
)

# The layers have no use for bfloat16 dot products, nor their vector code for -O3's extra passes.
# Scheduling interleaves the chains of neighbouring vectors, which GCC leaves apart on x86.
set_source_files_properties(../cpu/layers/pool.cc ../cpu/layers/rows.cc ../cpu/layers/tiles.cc
  TARGET_DIRECTORY trueattn_objects PROPERTIES
  COMPILE_DEFINITIONS HWY_BROKEN_AVX3_DL_ZEN4=HWY_AVX3_ZEN4
  COMPILE_OPTIONS "$<$<CONFIG:Release>:-O2>;$<$<AND:$<CONFIG:Release>,$<CXX_COMPILER_ID:GNU>>:-fschedule-insns;-fsched-pressure>")
