kvferry_layer(kernels SOURCES copy.cpp copy_cpu.cpp device.cpp stack.cpp)
target_sources(kvferry_kernels PRIVATE indices.cpp move.cpp store.cpp)

if(KVFERRY_WITH_CUDA)
  target_sources(kvferry_kernels PRIVATE copy_cuda.cu device_cuda.cpp ipc_cuda.cpp trace_cuda.cpp)
  target_sources(kvferry_kernels PRIVATE indices_cuda.cu move_cuda.cu scratch_cuda.cpp store_cuda.cu)
  target_link_libraries(kvferry_kernels PRIVATE CUDA::cudart_static)
else()
  target_sources(kvferry_kernels PRIVATE without_cuda.cpp)
  target_sources(kvferry_kernels PRIVATE operators_without_cuda.cpp)
endif()

add_subdirectory(codec)
