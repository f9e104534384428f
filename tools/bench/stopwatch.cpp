#include "bench/stopwatch.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "bench/orders.h"

namespace kvferry::bench {
namespace {

/// A GPU's copies are slower for a while after memory has been freed.
constexpr double kSettlingS = 0.1;

}  // namespace

double percentile(std::vector<double> samples, double fraction) {
  std::sort(samples.begin(), samples.end());
  const double rank = std::ceil(fraction * static_cast<double>(samples.size()));
  return samples.at(static_cast<size_t>(std::max(rank, 1.0)) - 1);
}

Stopwatch::Stopwatch(const Shape& shape, int64_t tokens, Device device)
    : device_(device),
      source_(random_bytes(shape, tokens, device)),
      destination_(random_bytes(shape, tokens, device)) {
  const gpu::DeviceScope scope(device);
  if (!device.is_cuda()) return;
  stream_.emplace();
  for (double spent_s = 0; spent_s < kSettlingS;) {
    spent_s += seconds([this](Stream stream) { plain_copy(stream); });
  }
}

double Stopwatch::seconds(const std::function<void(Stream)>& work) {
  // An untimed copy comes first. It pushes the work's data out of the caches, and keeps a GPU busy
  // while the host queues the work.
  if (!stream_) {
    plain_copy(nullptr);
    const double start_s = now_s();
    work(nullptr);
    return now_s() - start_s;
  }
  const gpu::DeviceScope scope(device_);
  Stream stream = stream_->get();
  gpu::Event start(gpu::Event::Timing::kOn);
  gpu::Event stop(gpu::Event::Timing::kOn);
  plain_copy(stream);
  start.record(stream);
  work(stream);
  stop.record(stream);
  return stop.seconds_since(start);
}

double Stopwatch::ceiling_seconds() {
  std::vector<double> samples(kRequestsPerPool);
  for (double& sample : samples) sample = seconds([this](Stream stream) { plain_copy(stream); });
  return median(samples);
}

void Stopwatch::plain_copy(Stream stream) {
  if (device_.is_cuda()) {
    gpu::memcpy_async(destination_.data(), source_.data(), source_.size(), stream);
  } else {
    std::memcpy(destination_.data(), source_.data(), source_.size());
  }
}

}  // namespace kvferry::bench
