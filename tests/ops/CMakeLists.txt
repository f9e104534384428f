kvferry_test(ops_test SOURCES copy_test.cpp flag_test.cpp USES kvferry_core kvferry_ops)

if(TARGET kvferry_torch)
  kvferry_test(torch_test SOURCES torch_test.cpp USES kvferry::torch)
  target_compile_options(torch_test PRIVATE -O0)
else()
  add_test(NAME torch_test COMMAND ${CMAKE_COMMAND} -E echo "no libtorch")
  set_tests_properties(torch_test PROPERTIES SKIP_REGULAR_EXPRESSION "no libtorch")
endif()

# A program that links both libraries has one set of flags only if each exports the pointer.
foreach(library kvferry kvferry_torch)
  add_test(NAME ${library}_shares_its_flags
           COMMAND ${CMAKE_NM} -D --defined-only $<TARGET_FILE:${library}>)
  set_tests_properties(${library}_shares_its_flags
                       PROPERTIES PASS_REGULAR_EXPRESSION out_of_range_flags)
  if(NOT TARGET kvferry_torch)
    break()
  endif()
endforeach()
