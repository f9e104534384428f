#include <algorithm>

#include "kernels/copy/upload.h"
#include "kernels/index/divisor.h"
#include "kernels/launch.cuh"

namespace kvferry::kernels::cuda {
namespace {

constexpr int kThreads = 256;
/// On a budget, each block stands for a multiprocessor.
constexpr int kBudgetedThreads = 1024;

struct Upload {
  const uint4* pinned;
  uint4* on_gpu;
  uint32_t units;
};
static_assert(sizeof(uint4) == kUploadUnitBytes);

__global__ void __launch_bounds__(kBudgetedThreads)
    upload_units(const __grid_constant__ Upload upload) {
  await_earlier_kernels();
  admit_next_kernel();
  for (uint32_t unit = blockIdx.x * blockDim.x + threadIdx.x; unit < upload.units;
       unit += gridDim.x * blockDim.x) {
    upload.on_gpu[unit] = __ldcv(upload.pinned + unit);  // the host has rewritten it
  }
}

}  // namespace

void load_upload() { load_kernel(upload_units); }

void upload(const std::byte* pinned, std::byte* on_gpu, size_t bytes,
            const gpu::Executor& executor) {
  if (bytes == 0) return;
  const int64_t units = divide_up(static_cast<int64_t>(bytes), kUploadUnitBytes);
  const int threads = executor.max_sms > 0 ? kBudgetedThreads : kThreads;
  int64_t blocks = divide_up(units, threads);
  if (executor.max_sms > 0) blocks = std::min<int64_t>(blocks, executor.max_sms);
  launch_kernel(upload_units, dim3(blocks), threads,
                Upload{reinterpret_cast<const uint4*>(pinned), reinterpret_cast<uint4*>(on_gpu),
                       static_cast<uint32_t>(units)},
                executor);
}

}  // namespace kvferry::kernels::cuda
