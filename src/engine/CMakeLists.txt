kvferry_layer(engine
  SOURCES arguments.cpp conveyor.cpp copier.cpp copy_job.cpp endowment.cpp engine.cpp fence.cpp
          link_gauge.cpp metrics.cpp progress.cpp receiver.cpp roster.cpp sender.cpp settings.cpp
          ticket.cpp transfer.cpp
  USES kvferry_coordinator)
# These all include much the same headers, which take longer to compile than they do.
set_target_properties(kvferry_engine PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)
target_compile_options(kvferry_engine PRIVATE -ftree-vectorize)
