#include <algorithm>

#include "kernels/backends.h"
#include "kernels/index/flag.h"
#include "kernels/index/indices.h"
#include "kernels/launch.cuh"

namespace kvferry::kernels::cuda {
namespace {

struct ExpansionLaunch {
  Expansion expansion;
  uint32_t* out_of_range;
};

/// A request to a block along x; the blocks along y share its positions.
__global__ void expand_pages(const __grid_constant__ ExpansionLaunch launch) {
  await_earlier_kernels();
  const Expansion& expansion = launch.expansion;
  const Expansion::Request request = expansion[blockIdx.x];
  if (expansion.out_of_range(request)) {
    *launch.out_of_range = 1;
    return;
  }
  for (uint32_t position = blockIdx.y * blockDim.x + threadIdx.x; position < request.length;
       position += gridDim.y * blockDim.x) {
    expansion.write(request, position);
  }
}

}  // namespace

void run(const Expansion& expansion, const gpu::Executor& executor) {
  constexpr int kThreads = 256;
  constexpr int64_t kMaxBlocks = 2048;
  // The lengths are on the GPU, but the output's size bounds their mean.
  const int64_t blocks_per_request =
      std::clamp<int64_t>(divide_up(expansion.output_size, expansion.requests * kThreads), 1,
                          divide_up(kMaxBlocks, expansion.requests));
  launch_kernel(expand_pages, dim3(expansion.requests, blocks_per_request), kThreads,
                ExpansionLaunch{expansion, out_of_range_flag(executor.device)}, executor);
}

}  // namespace kvferry::kernels::cuda
