kvferry_layer(ops
  SOURCES cache_copy.cpp call_context.cpp flashinfer.cpp listed_copy.cpp lmcache.cpp operator.cpp
          paged.cpp rows.cpp sglang.cpp sglang_hicache.cpp stored_parts.cpp tensor.cpp
          vllm.cpp
  USES kvferry_kernels
  PRIVATE kvferry_core)

# The files are small and share their headers, which take most of the time to compile.
set_target_properties(kvferry_ops PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

add_subdirectory(torch)
