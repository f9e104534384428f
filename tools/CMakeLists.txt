# Pools of test data. They are a library so that the tests can show that a wrong byte is noticed.
kvferry_layer(pattern
  SOURCES bench/decode_step.cpp bench/pattern.cpp bench/pool.cpp bench/stopwatch.cpp
  USES kvferry_core kvferry_kernels)
target_include_directories(kvferry_pattern PUBLIC .)
if(KVFERRY_WITH_CUDA)
  target_sources(kvferry_pattern PRIVATE bench/expandable.cpp bench/gpu.cu)
  target_link_libraries(kvferry_pattern PRIVATE CUDA::cudart_static)
else()
  target_sources(kvferry_pattern PRIVATE bench/without_cuda.cpp)
endif()
if(KVFERRY_WITH_CUDA)
  find_path(KVFERRY_CUBLAS_INCLUDE cublas_v2.h PATHS ${CUDAToolkit_INCLUDE_DIRS} NO_DEFAULT_PATH)
endif()
if(KVFERRY_WITH_CUDA AND KVFERRY_CUBLAS_INCLUDE)
  target_sources(kvferry_pattern PRIVATE bench/cublas.cpp)
else()
  target_sources(kvferry_pattern PRIVATE bench/without_cublas.cpp)
endif()

# What `kvferry doctor` finds and makes of it. The tests give it machines that they have made up.
kvferry_layer(doctor
  SOURCES cli/doctor_json.cpp cli/doctor_judgement.cpp cli/doctor_survey.cpp
  PRIVATE kvferry_transport third_party::json third_party::ucx)
target_include_directories(kvferry_doctor PUBLIC .)
target_compile_options(kvferry_doctor PRIVATE -O0)
target_compile_definitions(kvferry_doctor PRIVATE KVFERRY_VERSION="${PROJECT_VERSION}"
                                                  KVFERRY_WITH_CUDA=$<BOOL:${KVFERRY_WITH_CUDA}>)
if(KVFERRY_WITH_CUDA AND KVFERRY_NCCL_INCLUDE)
  target_compile_definitions(kvferry_doctor PRIVATE KVFERRY_WITH_NCCL)
  target_include_directories(kvferry_doctor SYSTEM PRIVATE ${KVFERRY_NCCL_INCLUDE}
                                                           ${CUDAToolkit_INCLUDE_DIRS})
endif()

add_executable(kvferry_cli
  bench/channel.cpp
  bench/config.cpp
  bench/fleet.cpp
  bench/machine.cpp
  bench/players/engine.cpp
  bench/players/player.cpp
  bench/players/sockets.cpp
  bench/players/ucx.cpp
  bench/process.cpp
  bench/results.cpp
  bench/run.cpp
  bench/sections.cpp
  bench/sections/coding.cpp
  bench/sections/copies.cpp
  bench/sections/delays.cpp
  bench/sections/interference.cpp
  bench/sections/layouts.cpp
  bench/sections/paths.cpp
  bench/sections/replay.cpp
  bench/sections/scaling.cpp
  bench/trace.cpp
  bench/worker.cpp
  cli/coordinator.cpp
  cli/demo.cpp
  cli/doctor.cpp
  cli/json.cpp
  cli/link.cpp
  cli/main.cpp
  cli/progress.cpp
  cli/status.cpp
  link/conversation.cpp
  link/invitation.cpp
  link/trial.cpp)
target_compile_definitions(kvferry_cli PRIVATE KVFERRY_VERSION="${PROJECT_VERSION}")
target_link_libraries(kvferry_cli PRIVATE kvferry_doctor kvferry_election kvferry_engine
                      kvferry_pattern third_party::cli11 third_party::json third_party::ucx)
if(KVFERRY_WITH_CUDA AND KVFERRY_NCCL_INCLUDE)
  target_sources(kvferry_cli PRIVATE bench/players/nccl.cpp)
  target_include_directories(kvferry_cli SYSTEM PRIVATE ${KVFERRY_NCCL_INCLUDE}
                                                        ${CUDAToolkit_INCLUDE_DIRS})
else()
  target_sources(kvferry_cli PRIVATE bench/players/without_nccl.cpp)
endif()

# Nothing here is on a hot path, so it is built for a short compile: the small files as one unit,
# and the two with a heavy header apart.
target_compile_options(kvferry_cli PRIVATE -O1)
set_target_properties(kvferry_cli PROPERTIES OUTPUT_NAME kvferry UNITY_BUILD ON
                                             UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(cli/json.cpp cli/main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                                                         COMPILE_OPTIONS -O0)

install(TARGETS kvferry_cli RUNTIME DESTINATION bin)
