kvferry_layer(gpu SOURCES device.cpp keep_alive.cpp trace.cpp
                  USES kvferry_base PRIVATE ${CMAKE_DL_LIBS})

if(KVFERRY_WITH_CUDA)
  target_sources(kvferry_gpu PRIVATE device_cuda.cpp ipc_cuda.cpp scratch_cuda.cpp)
  target_link_libraries(kvferry_gpu PRIVATE CUDA::cudart_static)
else()
  target_sources(kvferry_gpu PRIVATE without_cuda.cpp)
endif()
