add_library(kvferry_test_harness STATIC harness.cpp instances.cpp raw_socket.cpp valve.cpp)
target_link_libraries(kvferry_test_harness PUBLIC kvferry_engine kvferry_test_support GTest::gtest)

kvferry_test(engine_test
  SOURCES c_api_test.cpp calls_test.cpp coding_test.cpp doors_test.cpp embedding_test.cpp
          errors_test.cpp ownership_test.cpp peers_user_test.cpp property_test.cpp watching_test.cpp
  USES kvferry_test_harness)

# The tests spend their time in the engine and the oracle, so they are built for a short compile.
target_compile_options(kvferry_test_harness PRIVATE -O0)
target_compile_options(engine_test PRIVATE -O0 -g0)
set_target_properties(kvferry_test_harness engine_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
