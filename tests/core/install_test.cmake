# Installs the build in BUILD, then builds and runs the C example in EXAMPLE against that copy.
set(folder ${BUILD}/install_test)
file(REMOVE_RECURSE ${folder})
set(quietly OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
execute_process(COMMAND ${CMAKE_COMMAND} --install ${BUILD} --prefix ${folder}/prefix ${quietly})
execute_process(COMMAND ${CMAKE_COMMAND} -S ${EXAMPLE} -B ${folder}/build
                        -DCMAKE_PREFIX_PATH=${folder}/prefix ${quietly})
execute_process(COMMAND ${CMAKE_COMMAND} --build ${folder}/build ${quietly})
execute_process(COMMAND ${folder}/build/attention OUTPUT_VARIABLE printed COMMAND_ERROR_IS_FATAL ANY)
if(NOT printed MATCHES ": 2 3 5\n$")
  message(FATAL_ERROR "The example printed: ${printed}")
endif()
