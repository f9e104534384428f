#include <algorithm>

#include "kernels/backends.h"
#include "kernels/index/indices.h"
#include "kernels/launch.cuh"

namespace kvferry::kernels::cuda {
namespace {

__device__ uint32_t out_of_range;

/// A request to a block along x; the blocks along y share its positions.
__global__ void expand_pages(const __grid_constant__ Expansion expansion) {
  await_earlier_kernels();
  const Expansion::Request request = expansion[blockIdx.x];
  if (expansion.out_of_range(request)) {
    out_of_range = 1;
    return;
  }
  for (uint32_t position = blockIdx.y * blockDim.x + threadIdx.x; position < request.length;
       position += gridDim.y * blockDim.x) {
    expansion.write(request, position);
  }
}

}  // namespace

uint32_t* out_of_range_flag() {
  void* address = nullptr;
  gpu::check(cudaGetSymbolAddress(&address, out_of_range), "loading the kernels");
  return static_cast<uint32_t*>(address);
}

bool take_out_of_range(Stream stream) {
  uint32_t* const flag = out_of_range_flag();
  uint32_t raised = 0;
  gpu::memcpy_async(&raised, flag, sizeof(raised), stream);
  gpu::synchronize(stream);
  if (raised == 0) return false;
  gpu::check(cudaMemsetAsync(flag, 0, sizeof(raised), stream), "clearing a flag");
  gpu::synchronize(stream);
  return true;
}

void run(const Expansion& expansion, const gpu::Executor& executor) {
  constexpr int kThreads = 256;
  constexpr int64_t kMaxBlocks = 2048;
  // The lengths are on the GPU, but the output's size bounds their mean.
  const int64_t blocks_per_request =
      std::clamp<int64_t>(divide_up(expansion.output_size, expansion.requests * kThreads), 1,
                          divide_up(kMaxBlocks, expansion.requests));
  launch_kernel(expand_pages, dim3(expansion.requests, blocks_per_request), kThreads, expansion,
                executor);
}

}  // namespace kvferry::kernels::cuda
