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

DecodeStep::DecodeStep(Device device)
    : device_(device),
      weights_(random_bytes(kLlama8b, weight_tokens(device), device)),
      sink_(gpu::Buffer::on(device, sizeof(uint64_t))) {
  const gpu::DeviceScope scope(device);
  if (device.is_cuda()) stream_.emplace();
}

double DecodeStep::run() {
  const std::span<const std::byte> weights(weights_.data(), weights_.size());
  if (!stream_) {
    const double start_s = now_s();
    const std::span words(reinterpret_cast<const uint64_t*>(weights.data()),
                          weights.size() / sizeof(uint64_t));
    const uint64_t sum = std::reduce(words.begin(), words.end());
    std::memcpy(sink_.data(), &sum, sizeof sum);
    return now_s() - start_s;
  }
  const gpu::DeviceScope scope(device_);
  gpu::Event start(gpu::Event::Timing::kOn);
  gpu::Event stop(gpu::Event::Timing::kOn);
  start.record(stream_->get());
  for (int pass = 0; pass < kPassesOnGpu; ++pass) {
    read_on_gpu(weights, reinterpret_cast<uint32_t*>(sink_.data()), stream_->get());
  }
  stop.record(stream_->get());
  return stop.seconds_since(start);
}

}  // namespace kvferry::bench
