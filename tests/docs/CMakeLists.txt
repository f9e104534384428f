# Builds and runs the C++ sample of docs/api.md.
set(page ${PROJECT_SOURCE_DIR}/docs/api.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
file(READ ${page} text)
if(NOT text MATCHES "```cpp\n([^`]+)```")
  message(FATAL_ERROR "${page} has no C++ sample")
endif()
file(CONFIGURE OUTPUT api_sample.cpp CONTENT "@CMAKE_MATCH_1@" @ONLY)

add_executable(api_sample ${CMAKE_CURRENT_BINARY_DIR}/api_sample.cpp)
target_link_libraries(api_sample PRIVATE kvferry::sender kvferry::receiver)
add_test(NAME api_sample COMMAND api_sample)
set_tests_properties(api_sample PROPERTIES TIMEOUT 60)
