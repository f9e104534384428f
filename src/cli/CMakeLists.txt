# Pools of test data. They are a library so that the tests can show that a wrong byte is noticed.
kvferry_layer(pattern
  SOURCES bench/pattern.cpp bench/pool.cpp bench/stopwatch.cpp
  USES kvferry_kernels)
if(KVFERRY_WITH_CUDA)
  target_sources(kvferry_pattern PRIVATE bench/gpu.cu)
  target_link_libraries(kvferry_pattern PRIVATE CUDA::cudart_static)
else()
  target_sources(kvferry_pattern PRIVATE bench/without_cuda.cpp)
endif()

add_executable(kvferry_cli
  bench/channel.cpp
  bench/copies.cpp
  bench/fleet.cpp
  bench/machine.cpp
  bench/process.cpp
  bench/replay.cpp
  bench/results.cpp
  bench/sections.cpp
  bench/trace.cpp
  bench/transfers.cpp
  bench/worker.cpp
  coordinator.cpp
  demo.cpp
  json.cpp
  main.cpp
  progress.cpp
  status.cpp)
target_compile_definitions(kvferry_cli PRIVATE KVFERRY_VERSION="${PROJECT_VERSION}")
target_link_libraries(kvferry_cli PRIVATE kvferry_engine kvferry_pattern third_party::cli11
                                          third_party::fmt third_party::json)

# Nothing here is on a hot path, so it is built for a short compile: the small files as one unit,
# and the two with a heavy header apart.
target_compile_options(kvferry_cli PRIVATE -O1)
set_target_properties(kvferry_cli PROPERTIES OUTPUT_NAME kvferry UNITY_BUILD ON
                                             UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(json.cpp main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                                                         COMPILE_OPTIONS -O0)

install(TARGETS kvferry_cli RUNTIME DESTINATION bin)
