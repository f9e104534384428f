#include <algorithm>

#include "kernels/codec/gpu_kernels.cuh"
#include "kernels/launch.cuh"

namespace kvferry::kernels::codec::on_gpu {
namespace {

constexpr int kThreads = 256;
/// As many as an SM has registers for.
constexpr int64_t kWarpsPerSm = kMaxThreads / kWarpSize;

/// With the whole GPU, thread blocks are small enough to slip in beside other work. On a budget,
/// each fills its SM.
uint32_t threads_for(const Budget& budget) { return budget.max_sms > 0 ? kMaxThreads : kThreads; }

int sms_for(const Budget& budget) {
  return budget.max_sms > 0 ? std::min(budget.max_sms, budget.gpu_sms) : budget.gpu_sms;
}

class Grid {
 public:
  Grid(const Job& job, bool codes, const Budget& budget)
      : threads_(threads_for(budget)), stream_(budget.stream) {
    const int64_t blocks = std::max<int64_t>(job.extent.blocks, 1);
    blocks_per_warp_ =
        divide_up(blocks, std::min<int64_t>(sms_for(budget) * kWarpsPerSm, kMaxWarps));
    // Short stretches keep the accesses under way close together, which DRAM rewards. Coding gains
    // more from having every warp resident.
    if (!codes && budget.max_sms == 0) blocks_per_warp_ = std::min(blocks_per_warp_, 2U);
    thread_blocks_ = divide_up(blocks, int64_t{blocks_per_warp_} * warps());
  }

  /// Each warp gets `workspace_bytes` of shared memory.
  template <class... Rest>
  void launch(void (*kernel)(Job, uint32_t, Rest...), uint32_t workspace_bytes, Job job,
              Rest... rest) {
    void* parameters[] = {&job, &blocks_per_warp_, &rest...};
    gpu::check(cudaLaunchKernel(kernel, thread_blocks_, threads_, parameters,
                                size_t{workspace_bytes} * warps(), stream_),
               "launching a chunk's coding");
  }

 private:
  uint32_t warps() const { return threads_ / kWarpSize; }

  uint32_t threads_;
  uint32_t thread_blocks_;
  uint32_t blocks_per_warp_;
  Stream stream_;
};

template <class Kernel>
void load(Kernel kernel, uint32_t workspace_bytes) {
  gpu::check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  workspace_bytes * kWarpsPerSm),
             "loading the kernels");
  cuda::load_kernel(kernel);
}

}  // namespace

void load_kernels() {
  load(measure_blocks, 0);
  load(pack_blocks<false>, 0);
  load(pack_blocks<true>, Workspace::kBytes);
  load(unpack_blocks<false>, 0);
  load(unpack_blocks<true>, Workspace::kBytes);
}

void pack(const Job& job, bool compress, std::byte* out, const Budget& budget) {
  Grid grid(job, compress, budget);
  if (compress) {
    grid.launch(measure_blocks, 0, job);
    grid.launch(pack_blocks<true>, Workspace::kBytes, job, out);
  } else {
    grid.launch(pack_blocks<false>, 0, job, out);
  }
}

void unpack(const Job& job, const Sections& sections, const std::byte* packed,
            const Budget& budget) {
  Grid grid(job, sections.has_directory, budget);
  if (sections.has_directory) {
    grid.launch(unpack_blocks<true>, Workspace::kBytes, job, sections, packed);
  } else {
    grid.launch(unpack_blocks<false>, 0, job, sections, packed);
  }
}

}  // namespace kvferry::kernels::codec::on_gpu
