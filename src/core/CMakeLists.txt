set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
add_custom_command(
  OUTPUT ${generated}/wire_generated.h
  COMMAND ${KVFERRY_FLATC} --cpp --scoped-enums -o ${generated}
          ${CMAKE_CURRENT_SOURCE_DIR}/protocol/wire.fbs
  DEPENDS protocol/wire.fbs)

file(GLOB sources CONFIGURE_DEPENDS cache/*.cpp protocol/*.cpp)
kvferry_layer(core
  SOURCES ${sources} ${generated}/wire_generated.h
  USES kvferry_base
  PRIVATE third_party::flatbuffers)
target_include_directories(kvferry_core SYSTEM PRIVATE ${generated})
# At -O2, GCC leaves the loops over a request's slots scalar.
target_compile_options(kvferry_core PRIVATE -ftree-vectorize)
# Without it, the ledger's prefetches for writing become reads, and each line crosses cores twice.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(kvferry_core PRIVATE -mprfchw)
endif()
