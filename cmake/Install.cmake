# Installs the library, its headers and a config for find_package(trueattn).
include(CMakePackageConfigHelpers)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/trueattn)
install(TARGETS trueattn EXPORT trueattn)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT trueattn FILE trueattn-config.cmake NAMESPACE trueattn:: DESTINATION ${config_dir})
write_basic_package_version_file(trueattn-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/trueattn-config-version.cmake DESTINATION ${config_dir})
