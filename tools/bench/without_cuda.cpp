// Stands in for gpu.cu and expandable.cpp in a build without CUDA, where no device is ever a GPU.

#include "bench/decode_step.h"
#include "bench/machine.h"
#include "bench/pool.h"

namespace kvferry::bench {
namespace {

[[noreturn]] void refuse() { throw gpu::CudaError("this kvferry was built without CUDA"); }

}  // namespace

void sweep_on_gpu(const Pattern& /*pattern*/, uint64_t* /*wrong*/, Stream /*stream*/) { refuse(); }

void read_on_gpu(std::span<const std::byte> /*weights*/, uint32_t* /*sink*/, Stream /*stream*/) {
  refuse();
}

std::function<void()> capture_graph(const std::function<void()>& /*queue*/, Stream /*stream*/) {
  refuse();
}

gpu::Buffer expandable_buffer(Device /*device*/, size_t /*bytes*/) { refuse(); }

int64_t free_gpu_bytes(Device /*device*/) { refuse(); }

}  // namespace kvferry::bench
