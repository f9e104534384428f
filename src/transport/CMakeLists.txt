set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
add_custom_command(
  OUTPUT ${generated}/signals_generated.h
  COMMAND ${KVFERRY_FLATC} --cpp --scoped-enums --gen-object-api -o ${generated}
          ${CMAKE_CURRENT_SOURCE_DIR}/signals.fbs
  DEPENDS signals.fbs)

file(GLOB sources CONFIGURE_DEPENDS *.cpp mapped/*.cpp tcp/*.cpp ucx/*.cpp)
kvferry_layer(transport
  SOURCES ${sources} ${generated}/signals_generated.h
  USES kvferry_gpu kvferry_net third_party::flatbuffers
  PRIVATE third_party::asio third_party::ucx OpenSSL::SSL)
target_include_directories(kvferry_transport SYSTEM PUBLIC ${generated})
set_source_files_properties(ucx/library.cpp PROPERTIES COMPILE_DEFINITIONS
                            KVFERRY_UCX_LIBRARY_DIR="${KVFERRY_UCX_LIBRARY_DIR}")

if(KVFERRY_WITH_CUDA)
  find_path(KVFERRY_NCCL_INCLUDE nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_HOME
            PATH_SUFFIXES include)
endif()
if(KVFERRY_WITH_CUDA AND KVFERRY_NCCL_INCLUDE)
  target_sources(kvferry_transport PRIVATE nccl/channel.cpp nccl/library.cpp)
  target_include_directories(kvferry_transport SYSTEM PRIVATE ${KVFERRY_NCCL_INCLUDE}
                                                              ${CUDAToolkit_INCLUDE_DIRS})
else()
  target_sources(kvferry_transport PRIVATE nccl/without_nccl.cpp)
endif()

# Asio and FlatBuffers take longer to compile than the files that include them.
set_target_properties(kvferry_transport PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)
