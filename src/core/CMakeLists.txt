target_sources(trueattn_objects PRIVATE
  arguments.cc
  attention_api.cc
  call_counts.cc
  context.cc
  error.cc
  operands.cc
  validate.cc
)
set_source_files_properties(attention_api.cc TARGET_DIRECTORY trueattn_objects
                            PROPERTIES COMPILE_DEFINITIONS TRUEATTN_VERSION="${PROJECT_VERSION}")
