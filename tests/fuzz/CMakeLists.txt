if(NOT KVFERRY_FUZZ)
  return()
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES Clang)
  message(FATAL_ERROR "KVFERRY_FUZZ needs clang. On Debian or Ubuntu, install clang and "
                      "libclang-rt-dev, and use the preset \"fuzz\".")
endif()

add_custom_target(fuzzers)

# kvferry_fuzzer(<name> SOURCES ... USES ...) declares a libFuzzer program.
function(kvferry_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 fuzzer "" "" "SOURCES;USES")
  add_executable(${name} ${fuzzer_SOURCES})
  target_link_libraries(${name} PRIVATE ${fuzzer_USES})
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name})
endfunction()

add_library(message_rig STATIC message_rig.cpp)
target_link_libraries(message_rig PUBLIC kvferry_test_support)
kvferry_fuzzer(message_fuzzer SOURCES message_fuzzer.cpp USES message_rig)

add_executable(message_seeds message_seeds.cpp ../core/samples.cpp)
target_link_libraries(message_seeds PRIVATE message_rig)
add_custom_command(TARGET message_seeds POST_BUILD
                   COMMAND message_seeds ${PROJECT_BINARY_DIR}/corpus/messages)
add_dependencies(fuzzers message_seeds)

kvferry_fuzzer(chunk_fuzzer SOURCES chunk_fuzzer.cpp USES kvferry_kernels)
target_include_directories(chunk_fuzzer PRIVATE ${PROJECT_SOURCE_DIR}/tests)
# Following the branches that make the samples would take most of the time.
target_compile_options(chunk_fuzzer PRIVATE -fno-sanitize=fuzzer-no-link)
