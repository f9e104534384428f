# kvferry::torch, where there is a libtorch: under CMAKE_PREFIX_PATH, or that of Python_EXECUTABLE.
# Torch's own CMake package would bring in its CUDA toolchain and flags, of which this needs nothing.

if(SKBUILD)
  return()
endif()

set(hints "")
if(Python_EXECUTABLE)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u, sys; print(*u.find_spec('torch').submodule_search_locations, sys.prefix, sep=';')"
    OUTPUT_VARIABLE hints OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
# torch.utils.cmake_prefix_path is <torch>/share/cmake.
foreach(prefix ${CMAKE_PREFIX_PATH})
  list(APPEND hints ${prefix}/../..)
endforeach()

find_path(KVFERRY_torch_INCLUDE ATen/core/Tensor.h HINTS ${hints} PATH_SUFFIXES include)
foreach(library c10 torch_cpu torch)
  find_library(KVFERRY_${library}_LIBRARY ${library} HINTS ${hints} PATH_SUFFIXES lib)
  # Conda links to the libraries from the package, and they find their own by their real place.
  file(REAL_PATH ${KVFERRY_${library}_LIBRARY} path)
  list(APPEND libtorch ${path})
endforeach()
if(NOT KVFERRY_torch_INCLUDE OR libtorch MATCHES "NOTFOUND")
  message(STATUS "kvferry: no libtorch, so no kvferry::torch")
  return()
endif()

add_library(third_party::torch INTERFACE IMPORTED GLOBAL)
# After the system's, because a conda prefix has the headers of other libraries too.
target_compile_options(third_party::torch INTERFACE -idirafter${KVFERRY_torch_INCLUDE})
target_link_libraries(third_party::torch INTERFACE ${libtorch})
# It may need a newer libstdc++ than the compiler's, and then finds its own at run time.
target_link_options(third_party::torch INTERFACE LINKER:--allow-shlib-undefined)

add_library(kvferry_torch SHARED call.cpp)
add_library(kvferry::torch ALIAS kvferry_torch)
target_include_directories(kvferry_torch PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                $<INSTALL_INTERFACE:include>)
target_link_libraries(kvferry_torch PUBLIC $<BUILD_INTERFACE:third_party::torch>
                                    PRIVATE kvferry_core kvferry_ops ${CMAKE_DL_LIBS})
target_link_options(kvferry_torch PRIVATE LINKER:--exclude-libs,ALL)
target_compile_options(kvferry_torch PRIVATE -O1)
set_target_properties(kvferry_torch PROPERTIES EXPORT_NAME torch
                                               LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
# Installed, it leaves libtorch to its user, who has at::Tensor from there anyway.
install(TARGETS kvferry_torch EXPORT kvferry)
