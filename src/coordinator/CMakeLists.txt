kvferry_layer(coordinator SOURCES client.cpp query.cpp server.cpp USES kvferry_transport)
