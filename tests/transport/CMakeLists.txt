kvferry_test(conformance_test SOURCES conformance_test.cpp gpu_share_test.cpp ipc_test.cpp
                                     page_readers_test.cpp partner.cpp ports_test.cpp
                                     virtual_pool.cpp
             USES kvferry_test_harness)
target_compile_options(conformance_test PRIVATE -O0 -g0)
set_target_properties(conformance_test PROPERTIES UNITY_BUILD ON)
if(KVFERRY_WITH_CUDA)
  target_compile_definitions(conformance_test PRIVATE KVFERRY_WITH_CUDA)
  target_link_libraries(conformance_test PRIVATE CUDA::cudart_static)
endif()
