cmake_minimum_required(VERSION 3.25)
project(kvferry VERSION 0.2.0 LANGUAGES CXX)

if(SKBUILD OR NOT PROJECT_IS_TOP_LEVEL)
  set(developing OFF)
else()
  set(developing ON)
endif()

set(KVFERRY_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO if nvcc is found")
option(KVFERRY_PYTHON "Build the Python extension" OFF)
option(KVFERRY_TESTS "Build the tests, examples and benchmarks" ${developing})
option(KVFERRY_WERROR "Treat compiler warnings as errors" OFF)
option(KVFERRY_FUZZ "Build the libFuzzer targets, with clang" OFF)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(Toolchain)
include(Dependencies)

# Each folder may use those before it.
foreach(folder base core gpu kernels net metrics transport coordinator engine ops)
  add_subdirectory(src/${folder})
endforeach()
add_subdirectory(tools)
include(Library)

if(KVFERRY_PYTHON)
  add_subdirectory(python)
endif()

if(KVFERRY_TESTS)
  enable_testing()
  foreach(folder examples benchmarks tests)
    add_subdirectory(${folder})
  endforeach()
endif()
