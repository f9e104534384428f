kvferry_layer(engine
  SOURCES arguments.cpp channel_table.cpp copies.cpp copier.cpp copy_job.cpp resources.cpp engine.cpp fence.cpp
          metrics.cpp node_thread.cpp receiver.cpp transfer_table.cpp sender.cpp settings.cpp
          transfer_state.cpp transfer.cpp traffic.cpp c_api.cpp
  USES kvferry_coordinator kvferry_kernels kvferry_transport)
# These all include much the same headers, which take longer to compile than they do.
set_target_properties(kvferry_engine PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)
set_source_files_properties(c_api.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O1
                            COMPILE_DEFINITIONS KVFERRY_VERSION="${PROJECT_VERSION}")
target_compile_options(kvferry_engine PRIVATE -ftree-vectorize)
