target_sources(trueattn_objects PRIVATE arguments.cc call_counts.cc context.cc error.cc version.cc)
set_source_files_properties(version.cc TARGET_DIRECTORY trueattn_objects
                            PROPERTIES COMPILE_DEFINITIONS TRUEATTN_VERSION="${PROJECT_VERSION}")
