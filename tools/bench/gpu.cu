// The benchmarks' own kernels. A build without CUDA has without_cuda.cpp instead.

#include <cuda_runtime.h>

#include <memory>

#include "bench/decode_step.h"
#include "bench/machine.h"
#include "bench/pattern.h"
#include "gpu/cuda_check.h"
#include "gpu/device.h"

namespace kvferry::bench {
namespace {

constexpr int kWarpSize = 32;
constexpr int kWarpsPerBlock = 8;

// A warp takes one token of the plane blockIdx.y.
__global__ void sweep_kernel(Pattern pattern, unsigned long long* wrong) {
  const int token = blockIdx.x * kWarpsPerBlock + threadIdx.y;
  if (token >= pattern.tokens || pattern.slots[token] < 0) return;
  unsigned long long differing = 0;
  for (int head = 0; head < pattern.pool.heads; ++head) {
    const PatternHead at = head_of(pattern, blockIdx.y, token, head);
    for (int i = threadIdx.x; i < pattern.pool.head_words; i += kWarpSize) {
      if (wrong == nullptr) {
        at.fill(i);
      } else if (at.is_wrong(i)) {
        ++differing;
      }
    }
  }
  if (differing != 0) atomicAdd(wrong, differing);
}

constexpr int kReadThreads = 256;
constexpr int kReadsPerThread = DecodeStep::kBlockBytes / sizeof(uint4) / kReadThreads;

// Many short blocks, like those of a matrix-vector product.
__global__ void read_kernel(const uint4* weights, uint32_t* sink) {
  const uint4* const block = weights + size_t{blockIdx.x} * kReadThreads * kReadsPerThread;
  uint32_t sum = 0;
#pragma unroll
  for (int i = 0; i < kReadsPerThread; ++i) {
    const uint4 word = block[i * kReadThreads + threadIdx.x];
    sum += word.x ^ word.y ^ word.z ^ word.w;
  }
  // Hardly ever, but the compiler must keep the loads.
  if (sum == 0x9e3779b9) *sink = sum;
}

}  // namespace

void read_on_gpu(std::span<const std::byte> weights, uint32_t* sink, Stream stream) {
  read_kernel<<<weights.size() / DecodeStep::kBlockBytes, kReadThreads, 0, stream>>>(
      reinterpret_cast<const uint4*>(weights.data()), sink);
  gpu::check(cudaGetLastError(), "launching the stand-in decode step");
}

std::function<void()> capture_graph(const std::function<void()>& queue, Stream stream) {
  gpu::check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "beginning a capture");
  queue();
  cudaGraph_t captured = nullptr;
  gpu::check(cudaStreamEndCapture(stream, &captured), "ending a capture");
  const std::shared_ptr<CUgraph_st> graph(captured, cudaGraphDestroy);
  cudaGraphExec_t instance = nullptr;
  gpu::check(cudaGraphInstantiateWithFlags(&instance, graph.get(), 0), "instantiating a graph");
  const std::shared_ptr<CUgraphExec_st> executable(instance, cudaGraphExecDestroy);
  return [executable, stream] {
    gpu::check(cudaGraphLaunch(executable.get(), stream), "replaying a graph");
  };
}

void sweep_on_gpu(const Pattern& pattern, uint64_t* wrong, Stream stream) {
  if (pattern.tokens == 0) return;
  const dim3 grid((pattern.tokens + kWarpsPerBlock - 1) / kWarpsPerBlock,
                  pattern.pool.layers * pattern.pool.parts);
  sweep_kernel<<<grid, dim3(kWarpSize, kWarpsPerBlock), 0, stream>>>(
      pattern, reinterpret_cast<unsigned long long*>(wrong));
  gpu::check(cudaGetLastError(), "launching the pattern kernel");
}

int64_t free_gpu_bytes(Device device) {
  const gpu::DeviceScope scope(device);
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  gpu::check(cudaMemGetInfo(&free_bytes, &total_bytes), "asking for free memory");
  return static_cast<int64_t>(free_bytes);
}

}  // namespace kvferry::bench
