trueattn_add_cuda_test(hopper_ptx_test faults_test.cc recorded_test.cc)
target_compile_definitions(hopper_ptx_test
                           PRIVATE TRUEATTN_RECORDED="${CMAKE_CURRENT_SOURCE_DIR}/recorded.json")

trueattn_add_cuda_test(hopper_attention_test attention_test.cc SHARDS 2)
