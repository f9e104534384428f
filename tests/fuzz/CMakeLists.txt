if(NOT KVFERRY_FUZZ)
  # Never built. It tells clang-tidy how these files are compiled, if libFuzzer's header is here.
  file(GLOB provider /usr/lib/llvm-*/lib/clang/*/include/fuzzer/FuzzedDataProvider.h)
  if(provider MATCHES "^([^;]+)/fuzzer/")
    set(clang_headers ${CMAKE_MATCH_1})
    file(GLOB sources CONFIGURE_DEPENDS *.cpp)
    add_library(fuzz_sources OBJECT EXCLUDE_FROM_ALL ${sources})
    target_compile_options(fuzz_sources PRIVATE -idirafter${clang_headers})
    target_link_libraries(fuzz_sources PRIVATE kvferry_pattern kvferry_test_support
                                               kvferry_transport third_party::asio)
  endif()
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
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name})
endfunction()

add_library(message_rig STATIC message_rig.cpp)
target_link_libraries(message_rig PUBLIC kvferry_test_support)
kvferry_fuzzer(message_fuzzer SOURCES message_fuzzer.cpp USES message_rig)

kvferry_fuzzer(chunk_fuzzer SOURCES chunk_fuzzer.cpp USES kvferry_kernels)
# Following the branches that make the samples would take most of the time.
target_compile_options(chunk_fuzzer PRIVATE -fno-sanitize=fuzzer-no-link)

kvferry_fuzzer(link_fuzzer SOURCES link_fuzzer.cpp USES kvferry_net)
kvferry_fuzzer(signal_fuzzer SOURCES signal_fuzzer.cpp USES kvferry_transport)
kvferry_fuzzer(stream_fuzzer SOURCES stream_fuzzer.cpp USES kvferry_transport third_party::asio)

set(readers bench/config.cpp bench/machine.cpp bench/results.cpp bench/trace.cpp cli/json.cpp)
list(TRANSFORM readers PREPEND ${PROJECT_SOURCE_DIR}/tools/)
kvferry_fuzzer(text_fuzzer
  SOURCES text_fuzzer.cpp ${readers}
  USES kvferry_election kvferry_pattern third_party::asio third_party::json)
target_compile_definitions(text_fuzzer PRIVATE KVFERRY_VERSION="")

add_executable(fuzz_seeds seeds.cpp ../core/samples.cpp)
target_link_libraries(fuzz_seeds PRIVATE kvferry_transport message_rig)
add_custom_command(TARGET fuzz_seeds POST_BUILD COMMAND fuzz_seeds ${PROJECT_BINARY_DIR}/corpus)
add_dependencies(fuzzers fuzz_seeds)

# clang 14 cannot compile a coroutine with this check.
target_compile_options(kvferry_transport PRIVATE -fno-sanitize=function)
target_compile_options(stream_fuzzer PRIVATE -fno-sanitize=function)
