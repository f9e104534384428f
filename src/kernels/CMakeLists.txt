kvferry_layer(kernels SOURCES copy.cpp copy_cpu.cpp device.cpp stack.cpp)

if(KVFERRY_WITH_CUDA)
  target_sources(kvferry_kernels PRIVATE copy_cuda.cu device_cuda.cpp)
  target_link_libraries(kvferry_kernels PRIVATE CUDA::cudart_static)
else()
  target_sources(kvferry_kernels PRIVATE without_cuda.cpp)
endif()
