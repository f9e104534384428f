kvferry_layer(kernels SOURCES copy.cpp copy_cpu.cpp device.cpp indices.cpp move.cpp stack.cpp
                             store.cpp)

if(KVFERRY_WITH_CUDA)
  target_sources(kvferry_kernels PRIVATE copy_cuda.cu device_cuda.cpp indices_cuda.cu ipc_cuda.cpp
                 move_cuda.cu scratch_cuda.cpp store_cuda.cu trace_cuda.cpp upload_cuda.cu)
  target_link_libraries(kvferry_kernels PRIVATE CUDA::cudart_static)
else()
  target_sources(kvferry_kernels PRIVATE operators_without_cuda.cpp without_cuda.cpp)
endif()

add_subdirectory(codec)
