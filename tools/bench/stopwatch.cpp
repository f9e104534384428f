#include "bench/stopwatch.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>

namespace kvferry::bench {
namespace {

/// A GPU's copies are slower for a while after memory has been freed.
constexpr double kSettlingS = 0.1;

/// One contiguous allocation that holds a request's pattern.
CacheLayout random_block(const Shape& shape, int64_t tokens, Device device) {
  Pool pool(shape, {.shuffled = false}, 0, tokens, device);
  pool.fill(0, pool.place({&tokens, 1}, 0).front());
  return pool.layout();
}

void* first_byte(const CacheLayout& layout) { return layout.parts.front().planes.at(0).base; }

}  // namespace

double percentile(std::vector<double> samples, double fraction) {
  std::sort(samples.begin(), samples.end());
  const double rank = std::ceil(fraction * static_cast<double>(samples.size()));
  return samples.at(static_cast<size_t>(std::max(rank, 1.0)) - 1);
}

Stopwatch::Stopwatch(const Shape& shape, int64_t tokens, Device device)
    : device_(device),
      bytes_(shape.token_bytes() * tokens),
      source_(random_block(shape, tokens, device)),
      destination_(random_block(shape, tokens, device)) {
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
    const auto start = std::chrono::steady_clock::now();
    work(nullptr);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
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
    gpu::memcpy_async(first_byte(destination_), first_byte(source_), bytes_, stream);
  } else {
    std::memcpy(first_byte(destination_), first_byte(source_), bytes_);
  }
}

}  // namespace kvferry::bench
