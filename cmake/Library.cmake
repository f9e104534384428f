# The shared library that C++ programs link, and its installation for find_package(kvferry).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Only what the public headers mark is exported, and the linker drops what that does not need.
add_library(kvferry SHARED)
foreach(layer base core coordinator engine ops)
  target_sources(kvferry PRIVATE $<TARGET_OBJECTS:kvferry_${layer}>)
endforeach()
target_link_libraries(kvferry PRIVATE kvferry_engine kvferry_ops)
target_link_options(kvferry PRIVATE LINKER:--exclude-libs,ALL LINKER:--gc-sections
                                    LINKER:--no-undefined)
target_include_directories(kvferry PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(kvferry PUBLIC cxx_std_20)
set_target_properties(kvferry PROPERTIES VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# All are in the one library, so that a process which is both has one ledger for each cache.
foreach(side node sender receiver)
  add_library(kvferry_${side} INTERFACE)
  add_library(kvferry::${side} ALIAS kvferry_${side})
  target_link_libraries(kvferry_${side} INTERFACE kvferry)
  set_target_properties(kvferry_${side} PROPERTIES EXPORT_NAME ${side})
endforeach()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kvferry)
install(TARGETS kvferry kvferry_node kvferry_sender kvferry_receiver EXPORT kvferry)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/kvferry TYPE INCLUDE)
install(EXPORT kvferry NAMESPACE kvferry:: FILE kvferryConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(kvferryConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/kvferryConfigVersion.cmake DESTINATION ${package_dir})
