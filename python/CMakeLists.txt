find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "The Python extension needs Python 3.10 or newer with its headers. On Debian "
                      "or Ubuntu, install python3-dev.")
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "The Python extension needs nanobind. Run `${Python_EXECUTABLE} -m pip "
                      "install nanobind`, or name another interpreter in Python_EXECUTABLE.")
endif()

# For the stable ABI, all that depends on Python's version is left to the package nanobind-backend.
if(SKBUILD_SABI_VERSION)
  set(backend BACKEND_MODULE nanobind_backend)
endif()
nanobind_add_module(kvferry_native ${backend} NB_DOMAIN kvferry NOMINSIZE NB_SUPPRESS_WARNINGS
  src/cache.cpp
  src/copy.cpp
  src/engine.cpp
  src/inbox.cpp
  src/module.cpp
  src/operators.cpp
  src/slot_list.cpp)
if(TARGET nanobind-static)
  target_compile_options(nanobind-static PRIVATE -w)
endif()
target_compile_definitions(kvferry_native PRIVATE KVFERRY_VERSION="${PROJECT_VERSION}")
target_link_libraries(kvferry_native PRIVATE kvferry_core kvferry_engine kvferry_ops)
# The module exports its entry point alone, so that it cannot clash with a host's libraries.
target_link_options(kvferry_native PRIVATE LINKER:--exclude-libs,ALL)

# The build tree holds the package too, for PYTHONPATH=<build>/python. Its sources are links.
set(package ${CMAKE_CURRENT_BINARY_DIR}/kvferry)
set_target_properties(kvferry_native PROPERTIES OUTPUT_NAME _native
                                                LIBRARY_OUTPUT_DIRECTORY ${package})
file(GLOB_RECURSE old_links ${package}/*.py ${package}/*.pyi)
file(REMOVE ${old_links} ${package}/py.typed)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/kvferry
     kvferry/*.py kvferry/*.pyi kvferry/*.typed)
foreach(source ${sources})
  cmake_path(GET source PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/kvferry/${source} ${package}/${source} SYMBOLIC)
endforeach()

add_custom_target(kvferry_python ALL DEPENDS kvferry_native)
install(TARGETS kvferry_native LIBRARY DESTINATION kvferry COMPONENT python EXCLUDE_FROM_ALL)

if(TARGET kvferry_cli)
  add_dependencies(kvferry_python kvferry_cli)
  add_custom_command(TARGET kvferry_python POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E make_directory ${package}/bin
    COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE:kvferry_cli> ${package}/bin/kvferry)
  install(TARGETS kvferry_cli RUNTIME DESTINATION kvferry/bin COMPONENT python EXCLUDE_FROM_ALL)
endif()
