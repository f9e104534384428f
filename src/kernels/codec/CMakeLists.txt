target_sources(kvferry_kernels PRIVATE block_avx2.cpp block_portable.cpp chunk.cpp host.cpp
                                       launcher.cpp)

if(KVFERRY_WITH_CUDA)
  target_sources(kvferry_kernels PRIVATE gpu.cu)
else()
  target_sources(kvferry_kernels PRIVATE without_cuda.cpp)
endif()
