kvferry_layer(kernels
  SOURCES codec/block_avx2.cpp codec/block_portable.cpp codec/chunk.cpp codec/host.cpp
          codec/launcher.cpp convert/rows_cpu.cpp convert/store.cpp copy/copy.cpp copy/copy_cpu.cpp copy/move.cpp
          copy/planes.cpp index/flag.cpp index/indices.cpp
  USES kvferry_gpu)

# Its loops choose between two roundings, which vectorises only if neither may trap.
set_source_files_properties(convert/rows_cpu.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

if(KVFERRY_WITH_CUDA)
  target_sources(kvferry_kernels PRIVATE convert/rows_cuda.cu)
  target_sources(kvferry_kernels PRIVATE codec/gpu.cu convert/store_cuda.cu copy/copy_cuda.cu
                 copy/move_cuda.cu copy/upload_cuda.cu index/indices_cuda.cu)
  target_link_libraries(kvferry_kernels PRIVATE CUDA::cudart_static)
else()
  target_sources(kvferry_kernels PRIVATE without_cuda.cpp)
endif()
