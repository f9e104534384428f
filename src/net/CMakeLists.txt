file(GLOB sources CONFIGURE_DEPENDS *.cpp)
kvferry_layer(net SOURCES ${sources} USES kvferry_core PRIVATE third_party::asio OpenSSL::SSL)
