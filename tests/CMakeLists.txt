find_package(GTest REQUIRED)
include(GoogleTest)

set(test_timeout_s 600)
if(CMAKE_CROSSCOMPILING)  # and so emulated
  set(test_timeout_s 3600)
endif()

# kvferry_test(<name> SOURCES ... [USES ...]) declares a GoogleTest program. CTest runs it whole.
function(kvferry_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;USES")
  add_executable(${name} ${test_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  target_link_libraries(${name} PRIVATE ${test_USES} GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=0)
  set_tests_properties(${name} PROPERTIES TIMEOUT ${test_timeout_s})
endfunction()

foreach(folder support core sim fuzz kernels transport engine ops fleet mpi cli docs)
  add_subdirectory(${folder})
endforeach()
