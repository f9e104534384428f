add_subdirectory(codec)
add_subdirectory(coordinator)
if(KVFERRY_WITH_CUDA)
  # A peer for operators.py. CUB is slow to compile, so it is built on request.
  add_library(cub_copy MODULE EXCLUDE_FROM_ALL cub_copy.cu)
endif()
