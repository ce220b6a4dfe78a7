target_sources(trueattn_objects PRIVATE api.cc operand_reader.cc validate.cc)
set_source_files_properties(api.cc TARGET_DIRECTORY trueattn_objects
                            PROPERTIES COMPILE_DEFINITIONS TRUEATTN_VERSION="${PROJECT_VERSION}")
