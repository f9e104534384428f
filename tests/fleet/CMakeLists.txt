add_executable(fleet_member member_main.cpp)
target_link_libraries(fleet_member PRIVATE kvferry_engine kvferry_test_support)
if(KVFERRY_WITH_CUDA)
  target_compile_definitions(fleet_member PRIVATE KVFERRY_WITH_CUDA)
  target_link_libraries(fleet_member PRIVATE CUDA::cudart_static)
endif()

add_library(kvferry_fleet STATIC member.cpp network.cpp process.cpp)
target_link_libraries(kvferry_fleet PUBLIC kvferry_coordinator)
target_include_directories(kvferry_fleet PUBLIC ${PROJECT_SOURCE_DIR}/tests)

add_executable(chaos chaos.cpp chaos_main.cpp traffic.cpp)
target_link_libraries(chaos PRIVATE kvferry_fleet)
add_dependencies(chaos fleet_member)

# These only give orders and wait, so they are built for a short compile.
set_target_properties(kvferry_fleet chaos PROPERTIES UNITY_BUILD ON)
foreach(target fleet_member kvferry_fleet chaos)
  target_compile_options(${target} PRIVATE -O0)
endforeach()
