if(CMAKE_CROSSCOMPILING)
  add_test(NAME multi_node_test COMMAND ${CMAKE_COMMAND} -E echo "no MPI for the target")
  set_tests_properties(multi_node_test PROPERTIES SKIP_REGULAR_EXPRESSION "no MPI")
  return()
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)

add_executable(multi_node_test multi_node_test.cpp)
target_compile_options(multi_node_test PRIVATE -O0 -g0)
target_link_libraries(multi_node_test PRIVATE kvferry_test_harness MPI::MPI_CXX)

# Open MPI stays on loopback, and must not load a UCX of its own, which may be too old.
add_test(NAME multi_node_test
         COMMAND ${MPIEXEC_EXECUTABLE} -np 9 --oversubscribe --bind-to none --allow-run-as-root
                 --mca pml ob1 --mca btl self,vader --mca osc ^ucx --mca oob_tcp_if_include lo
                 $<TARGET_FILE:multi_node_test>)
set_tests_properties(multi_node_test PROPERTIES TIMEOUT 600)
