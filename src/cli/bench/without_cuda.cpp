// Stands in for gpu.cu in a build without CUDA, where no device is ever a GPU.

#include "cli/bench/machine.h"
#include "cli/bench/pattern.h"
#include "kernels/device.h"

namespace kvferry::bench {

void sweep_on_gpu(const Pattern& /*pattern*/, uint64_t* /*wrong*/, Stream /*stream*/) {
  throw kernels::CudaError("this kvferry was built without CUDA");
}

int64_t free_gpu_bytes(Device /*device*/) {
  throw kernels::CudaError("this kvferry was built without CUDA");
}

}  // namespace kvferry::bench
