kvferry_test(kernels_test SOURCES copy_test.cpp device_test.cpp USES kvferry_kernels)
kvferry_test(codec_test SOURCES codec_test.cpp USES kvferry_kernels)

# The compiler alone does not know where the toolkit keeps NVTX's header.
add_test(NAME builds_without_nvtx
         COMMAND ${CMAKE_COMMAND} -E env --unset=CPATH --unset=CPLUS_INCLUDE_PATH
                 ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -I${PROJECT_SOURCE_DIR}/src
                 ${PROJECT_SOURCE_DIR}/src/gpu/trace.cpp)
