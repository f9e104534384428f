# Part of kvferry's build, and also a project of its own against an installed kvferry.
cmake_minimum_required(VERSION 3.25)
project(kvferry_examples LANGUAGES CXX)
if(PROJECT_IS_TOP_LEVEL)
  find_package(kvferry REQUIRED)
endif()

add_executable(prefill_node prefill_node.cpp)
target_link_libraries(prefill_node PRIVATE kvferry::sender)

add_executable(decode_node decode_node.cpp)
target_link_libraries(decode_node PRIVATE kvferry::receiver)
