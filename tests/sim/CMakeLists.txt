kvferry_test(sim_test
  SOURCES coordinator_host.cpp network.cpp pages.cpp process.cpp process_chunks.cpp
          process_links.cpp scenario.cpp sim_test.cpp world.cpp
  USES kvferry_test_support)
# One translation unit compiles in a third of the time.
set_target_properties(sim_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

add_executable(machine_scaling EXCLUDE_FROM_ALL machine_scaling.cpp)
target_link_libraries(machine_scaling PRIVATE kvferry_test_support)
