# Compilers and the settings that every target shares.

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

set(KVFERRY_WITH_CUDA OFF)
if(KVFERRY_CUDA STREQUAL "AUTO" OR KVFERRY_CUDA)
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(CMAKE_CUDA_COMPILER)
    set(KVFERRY_WITH_CUDA ON)
  elseif(NOT KVFERRY_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "KVFERRY_CUDA is on, but nvcc was not found. Install the CUDA toolkit, "
                        "12 or later, and put nvcc on PATH or set CUDA_HOME.")
  endif()
endif()

if(KVFERRY_WITH_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Machine code for Ampere and Hopper; the driver compiles the PTX for anything newer.
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  # Debian 12's CMake, 3.25.1, is the last that does not know this flag.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  find_package(CUDAToolkit 12 REQUIRED)
endif()
message(STATUS "kvferry: CUDA back end ${KVFERRY_WITH_CUDA}")

find_program(KVFERRY_CCACHE ccache)
if(KVFERRY_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${KVFERRY_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${KVFERRY_CCACHE})
endif()

add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
if(KVFERRY_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror>"
                      "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings;-Xcompiler=-Werror>")
endif()

# kvferry_layer(<name> SOURCES ... [USES ...] [PRIVATE ...]) declares one folder of src/ as the
# static library kvferry_<name>. USES reaches its users; PRIVATE does not.
function(kvferry_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "SOURCES;USES;PRIVATE")
  add_library(kvferry_${name} STATIC ${layer_SOURCES})
  target_include_directories(kvferry_${name} PUBLIC ${PROJECT_SOURCE_DIR}/include
                                                    ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(kvferry_${name} PUBLIC ${layer_USES} PRIVATE ${layer_PRIVATE})
endfunction()
