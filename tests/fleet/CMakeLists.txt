add_executable(fleet_member member_main.cpp)
target_link_libraries(fleet_member PRIVATE kvferry_engine kvferry_test_support)
if(KVFERRY_WITH_CUDA)
  target_compile_definitions(fleet_member PRIVATE KVFERRY_WITH_CUDA)
  target_link_libraries(fleet_member PRIVATE CUDA::cudart_static)
endif()

add_library(kvferry_fleet STATIC cluster.cpp member.cpp network.cpp process.cpp)
target_link_libraries(kvferry_fleet PUBLIC kvferry_coordinator kvferry_gpu)
target_include_directories(kvferry_fleet PUBLIC ${PROJECT_SOURCE_DIR}/tests)
add_dependencies(kvferry_fleet fleet_member)

add_executable(chaos chaos.cpp chaos_main.cpp traffic.cpp)
target_link_libraries(chaos PRIVATE kvferry_fleet)
foreach(run "tcp;seed=1" "ucx;seed=2;head_bytes=1024" "mapped;seed=3;convert=1"
            "tcp;seed=4;tp=2;coded=1;transfers=360" "tcp;seed=4;cp=2;convert=1;transfers=360")
  string(REGEX REPLACE "[;=]" "_" name "chaos_${run}")
  add_test(NAME ${name} COMMAND chaos transfers=720 round=120 lease_ms=300 transport=${run})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endforeach()

kvferry_test(fleet_test SOURCES failures_test.cpp standbys_test.cpp USES kvferry_fleet)
target_compile_definitions(fleet_test PRIVATE KVFERRY_ETCD="${KVFERRY_DEPS_DIR}/etcd/etcd")
add_dependencies(fleet_test kvferry_cli)

# These only give orders and wait, so they are built for a short compile.
set_target_properties(fleet_member kvferry_fleet chaos fleet_test PROPERTIES UNITY_BUILD ON)
foreach(target fleet_member kvferry_fleet chaos fleet_test)
  target_compile_options(${target} PRIVATE -O0)
endforeach()
