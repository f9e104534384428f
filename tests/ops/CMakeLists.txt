kvferry_test(ops_test SOURCES copy_test.cpp USES kvferry_core kvferry_ops)

if(TARGET kvferry_torch)
  kvferry_test(torch_test SOURCES torch_test.cpp USES kvferry::torch)
  target_compile_options(torch_test PRIVATE -O0)
else()
  add_test(NAME torch_test COMMAND ${CMAKE_COMMAND} -E echo "no libtorch")
  set_tests_properties(torch_test PROPERTIES SKIP_REGULAR_EXPRESSION "no libtorch")
endif()
