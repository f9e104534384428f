#include "bench/decode_step.h"

#include <cstring>
#include <numeric>

#include "bench/orders.h"

namespace kvferry::bench {
namespace {

constexpr int kPassesOnGpu = 32;

/// 1 GiB on a GPU. A core reads 128 MiB once in the time of a step.
int64_t weight_tokens(Device device) { return device.is_cuda() ? 8192 : 1024; }

}  // namespace

DecodeStep::DecodeStep(Device device, Step kind)
    : device_(device),
      kind_(kind),
      weights_(random_bytes(kLlama8b, weight_tokens(device), device, Values::kInFp8Range)),
      sink_(gpu::Buffer::on(device, sizeof(uint64_t))) {
  if (!device.is_cuda()) return;
  const gpu::DeviceScope scope(device);
  Stream stream = stream_.emplace().get();
  const std::span<const std::byte> weights(weights_.data(), weights_.size());
  if (kind == Step::kProducts) {
    queue_kernels_ = matrix_products(weights, stream);
  } else {
    queue_kernels_ = [weights, sink = reinterpret_cast<uint32_t*>(sink_.data()), stream] {
      for (int pass = 0; pass < kPassesOnGpu; ++pass) read_on_gpu(weights, sink, stream);
    };
  }
  // The first call loads its kernels, which is no part of the graph.
  queue_kernels_();
  gpu::synchronize(stream);
  replay_ = capture_graph(queue_kernels_, stream);
}

double DecodeStep::run() {
  // Events would miss the time for which another process keeps the step from starting.
  const double start_s = now_s();
  if (stream_) {
    const gpu::DeviceScope scope(device_);
    replay_();
    gpu::synchronize(stream_->get());
  } else {
    const std::span words(reinterpret_cast<const uint64_t*>(weights_.data()),
                          weights_.size() / sizeof(uint64_t));
    const uint64_t sum = std::reduce(words.begin(), words.end());
    std::memcpy(sink_.data(), &sum, sizeof sum);
  }
  return now_s() - start_s;
}

}  // namespace kvferry::bench
