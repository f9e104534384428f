set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
add_custom_command(
  OUTPUT ${generated}/wire_generated.h
  COMMAND ${KVFERRY_FLATC} --cpp --scoped-enums -o ${generated} ${CMAKE_CURRENT_SOURCE_DIR}/wire.fbs
  DEPENDS wire.fbs)

kvferry_layer(core
  SOURCES coordinator_machine.cpp coordinator_status.cpp fmt.cpp ledger.cpp mismatch.cpp node.cpp
          node_coordinator.cpp node_links.cpp offer.cpp peer.cpp plan.cpp pool.cpp ranges.cpp
          receiver_machine.cpp sender_machine.cpp shard.cpp staging.cpp text.cpp wire_decode.cpp
          wire_encode.cpp ${generated}/wire_generated.h
  USES third_party::fmt
  PRIVATE third_party::flatbuffers)
target_include_directories(kvferry_core SYSTEM PRIVATE ${generated})
# At -O2, GCC leaves the loops over a request's slots scalar.
target_compile_options(kvferry_core PRIVATE -ftree-vectorize)
# Without it, the ledger's prefetches for writing become reads, and each line crosses cores twice.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(kvferry_core PRIVATE -mprfchw)
endif()
