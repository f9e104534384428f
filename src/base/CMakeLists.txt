kvferry_layer(base SOURCES fmt.cpp fork.cpp log.cpp text.cpp thread.cpp
              USES third_party::fmt Threads::Threads PRIVATE third_party::spdlog)
# Nothing that is logged is on a hot path, and spdlog is slow to optimise.
set_source_files_properties(log.cpp PROPERTIES COMPILE_DEFINITIONS FMT_HEADER_ONLY
                                               COMPILE_OPTIONS -O0)
