kvferry_test(core_test
  SOURCES blocks_test.cpp cluster.cpp coordinator_test.cpp distrust_test.cpp failure_test.cpp handover_test.cpp
          mismatch_test.cpp named_test.cpp oracle_test.cpp overlap_test.cpp paths_test.cpp plan_test.cpp
          pool_test.cpp ranges_test.cpp report_test.cpp samples.cpp standing_test.cpp turns_test.cpp
          wire_test.cpp
  USES kvferry_test_support)
# GoogleTest's and the machines' headers cost more than the tests do.
set_target_properties(core_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 6)
