trueattn_add_cuda_test(hopper_ptx_test faults_test.cc recorded_test.cc)
configure_file(recorded.json ${PROJECT_BINARY_DIR}/gpu-tests/recorded.json COPYONLY)

trueattn_add_cuda_test(hopper_attention_test attention_test.cc SHARDS 2)
