kvferry_layer(metrics SOURCES page.cpp server.cpp USES kvferry_net PRIVATE third_party::asio)
set_source_files_properties(server.cpp PROPERTIES COMPILE_OPTIONS -O0)
