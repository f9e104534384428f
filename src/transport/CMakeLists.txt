set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
add_custom_command(
  OUTPUT ${generated}/signals_generated.h
  COMMAND ${KVFERRY_FLATC} --cpp --scoped-enums --gen-object-api -o ${generated}
          ${CMAKE_CURRENT_SOURCE_DIR}/signals.fbs
  DEPENDS signals.fbs)

kvferry_layer(transport
  SOURCES address.cpp connection.cpp event_loop.cpp framing.cpp link.cpp log.cpp mapped.cpp
          mapped_pools.cpp metrics_page.cpp metrics_server.cpp peers.cpp
          shared_memory.cpp signals.cpp tls.cpp token.cpp transports.cpp
          ucx.cpp ucx_context.cpp ucx_library.cpp ${generated}/signals_generated.h
  USES kvferry_core kvferry_kernels third_party::flatbuffers
  PRIVATE third_party::asio third_party::spdlog third_party::ucx OpenSSL::SSL)
target_include_directories(kvferry_transport SYSTEM PUBLIC ${generated})
set_source_files_properties(ucx_library.cpp PROPERTIES COMPILE_DEFINITIONS
                            KVFERRY_UCX_LIBRARY_DIR="${KVFERRY_UCX_LIBRARY_DIR}")
set_source_files_properties(metrics_server.cpp PROPERTIES COMPILE_OPTIONS -O0)
# Nothing that is logged is on a hot path, and spdlog is slow to optimise.
set_source_files_properties(log.cpp PROPERTIES COMPILE_DEFINITIONS FMT_HEADER_ONLY
                                               COMPILE_OPTIONS -O0)

if(KVFERRY_WITH_CUDA)
  find_path(KVFERRY_NCCL_INCLUDE nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_HOME
            PATH_SUFFIXES include)
endif()
if(KVFERRY_WITH_CUDA AND KVFERRY_NCCL_INCLUDE)
  target_sources(kvferry_transport PRIVATE nccl.cpp nccl_library.cpp)
  target_include_directories(kvferry_transport SYSTEM PRIVATE ${KVFERRY_NCCL_INCLUDE}
                                                              ${CUDAToolkit_INCLUDE_DIRS})
else()
  target_sources(kvferry_transport PRIVATE without_nccl.cpp)
endif()
