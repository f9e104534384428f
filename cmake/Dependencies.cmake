# Third-party libraries. The small ones are used as headers alone, so that nothing but hidden
# symbols of theirs ends up in a host process. UCX and libcurl are needed here for their headers:
# they are loaded at run time.

set(KVFERRY_DEPS_DIR ${PROJECT_SOURCE_DIR}/.deps
    CACHE PATH "Where scripts/fetch-libraries puts what it downloads")
option(KVFERRY_FETCH "Download missing libraries into KVFERRY_DEPS_DIR (Debian and Ubuntu)" ON)

find_package(Threads REQUIRED)
find_package(OpenSSL 3)
if(NOT OpenSSL_FOUND)
  message(FATAL_ERROR "kvferry needs the headers of OpenSSL 3. On Debian or Ubuntu, install libssl-dev.")
endif()

set(header_libraries asio flatbuffers fmt spdlog cli11 json curl)
set(asio_header asio.hpp)
set(flatbuffers_header flatbuffers/flatbuffers.h)
set(fmt_header fmt/format.h)
set(spdlog_header spdlog/spdlog.h)
set(cli11_header CLI/CLI.hpp)
set(json_header nlohmann/json.hpp)
set(curl_header curl/curl.h)

function(kvferry_is_recent_ucx result directory)
  file(STRINGS ${directory}/ucp/api/ucp_version.h minor REGEX "define UCP_API_MINOR +[0-9]+")
  string(REGEX MATCH "[0-9]+" minor "${minor}")
  if(minor LESS 19)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

macro(kvferry_find_libraries)
  set(missing "")
  foreach(library ${header_libraries})
    find_path(KVFERRY_${library}_INCLUDE ${${library}_header}
              HINTS ${KVFERRY_DEPS_DIR}/libraries/usr/include ${KVFERRY_DEPS_DIR}/curl)
    if(NOT KVFERRY_${library}_INCLUDE)
      list(APPEND missing ${${library}_header})
    endif()
  endforeach()
  find_program(KVFERRY_FLATC flatc HINTS ${KVFERRY_DEPS_DIR}/libraries/usr/bin)
  if(NOT KVFERRY_FLATC)
    list(APPEND missing flatc)
  endif()
  find_path(KVFERRY_ucx_INCLUDE ucp/api/ucp_version.h VALIDATOR kvferry_is_recent_ucx
            HINTS ${KVFERRY_DEPS_DIR}/ucx PATH_SUFFIXES libucx/include)
  if(NOT KVFERRY_ucx_INCLUDE)
    list(APPEND missing "the headers of UCX 1.19 or newer")
  endif()
endmacro()

kvferry_find_libraries()
if(missing AND KVFERRY_FETCH)
  set(wanted ${missing})
  list(TRANSFORM wanted REPLACE "^.*UCX.*$" ucx)
  list(TRANSFORM wanted REPLACE "^curl/.*$" curl)
  list(TRANSFORM wanted REPLACE "^(.*\\.h(pp)?|flatc)$" libraries)
  execute_process(COMMAND ${PROJECT_SOURCE_DIR}/scripts/fetch-libraries ${KVFERRY_DEPS_DIR} ${wanted})
  foreach(library ${header_libraries})
    unset(KVFERRY_${library}_INCLUDE CACHE)
  endforeach()
  kvferry_find_libraries()
endif()
if(missing)
  list(JOIN missing ", " missing)
  message(FATAL_ERROR
    "kvferry needs ${missing}. On Debian or Ubuntu, run scripts/fetch-libraries. Elsewhere, install "
    "standalone Asio, FlatBuffers with flatc, fmt, spdlog, CLI11, nlohmann/json, libcurl and UCX, "
    "and name their prefixes in CMAKE_PREFIX_PATH.")
endif()

foreach(library ${header_libraries} ucx)
  add_library(third_party::${library} INTERFACE IMPORTED GLOBAL)
  target_include_directories(third_party::${library} INTERFACE ${KVFERRY_${library}_INCLUDE})
endforeach()
# Asio 1.22 finds aligned_alloc only after a standard header, so one file would free with `delete`
# what another had allocated with that.
target_compile_definitions(third_party::asio INTERFACE ASIO_STANDALONE ASIO_NO_DEPRECATED
                                                       ASIO_DISABLE_STD_ALIGNED_ALLOC)
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")  # in which Asio 1.22 does not find coroutines
  target_compile_definitions(third_party::asio INTERFACE ASIO_HAS_CO_AWAIT ASIO_HAS_STD_COROUTINE)
endif()
target_link_libraries(third_party::asio INTERFACE Threads::Threads)
target_compile_definitions(third_party::spdlog INTERFACE SPDLOG_FMT_EXTERNAL)
target_link_libraries(third_party::spdlog INTERFACE third_party::fmt)
target_link_libraries(third_party::curl INTERFACE ${CMAKE_DL_LIBS})
target_link_libraries(third_party::ucx INTERFACE ${CMAKE_DL_LIBS})

# The UCX that a program from this build falls back on, where the system has none that will do. A
# wheel leaves this machine, and its package names the UCX that pip has installed beside it.
if(NOT SKBUILD)
  cmake_path(SET KVFERRY_UCX_LIBRARY_DIR NORMALIZE ${KVFERRY_ucx_INCLUDE}/../lib)
  # On a machine with RDMA ports, that which `scripts/fetch-libraries .deps verbs` adds comes first.
  string(APPEND KVFERRY_UCX_LIBRARY_DIR :${KVFERRY_DEPS_DIR}/verbs/lib)
  return()
endif()

# PyPI's UCX has no verbs module, so the wheel carries one that has.
set(KVFERRY_WHEEL_RDMA AUTO CACHE STRING "Put a UCX with RDMA into the wheel: ON, OFF or AUTO")
if(KVFERRY_WHEEL_RDMA STREQUAL "OFF")
  return()
endif()
if(KVFERRY_FETCH)
  # pip hides itself from a build through these variables.
  execute_process(COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONPATH --unset=PYTHONNOUSERSITE
                          ${PROJECT_SOURCE_DIR}/scripts/fetch-libraries ${KVFERRY_DEPS_DIR} verbs)
endif()
if(EXISTS ${KVFERRY_DEPS_DIR}/verbs/lib)
  install(DIRECTORY ${KVFERRY_DEPS_DIR}/verbs/lib/ DESTINATION kvferry/ucx COMPONENT python
          EXCLUDE_FROM_ALL)
elseif(KVFERRY_WHEEL_RDMA STREQUAL "AUTO")
  message(WARNING "No UCX with RDMA could be downloaded, so the wheel needs the system's for that.")
else()
  message(FATAL_ERROR "KVFERRY_WHEEL_RDMA is ON, but scripts/fetch-libraries got no UCX with RDMA.")
endif()
