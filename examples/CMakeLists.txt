# Part of kvferry's build, and also a project of its own against an installed kvferry.
cmake_minimum_required(VERSION 3.25)
project(kvferry_examples LANGUAGES C CXX)
if(PROJECT_IS_TOP_LEVEL)
  find_package(kvferry REQUIRED)
endif()

add_executable(prefill_node prefill_node.cpp)
target_link_libraries(prefill_node PRIVATE kvferry::sender)

add_executable(decode_node decode_node.cpp)
target_link_libraries(decode_node PRIVATE kvferry::receiver)

add_executable(hand_over hand_over.c)
target_link_libraries(hand_over PRIVATE kvferry::node)
set_target_properties(hand_over PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
if(NOT PROJECT_IS_TOP_LEVEL)
  target_compile_options(hand_over PRIVATE -Wall -Wextra -pedantic-errors)
  # For the flags of a build with sanitizers.
  set_target_properties(hand_over PROPERTIES LINKER_LANGUAGE CXX)
  add_test(NAME hand_over COMMAND hand_over)
  set_tests_properties(hand_over PROPERTIES TIMEOUT 60)
endif()
