add_library(kvferry_test_support STATIC cases.cpp model.cpp narrowing.cpp shards.cpp test_pool.cpp)
target_include_directories(kvferry_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(kvferry_test_support PUBLIC kvferry_core kvferry_kernels)
target_compile_options(kvferry_test_support PRIVATE -O1)
