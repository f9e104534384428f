#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "bench/pool.h"
#include "gpu/device.h"

namespace kvferry::bench {

/// The value that `fraction` of the samples do not exceed, by nearest rank.
double percentile(std::vector<double> samples, double fraction);
inline double median(const std::vector<double>& samples) { return percentile(samples, 0.5); }

/// Times copies of one request's size on a device, and the plain copy that is their ceiling.
class Stopwatch {
 public:
  Stopwatch(const Shape& shape, int64_t tokens, Device device);

  /// On a GPU, `work` queues on the stream that it is given, and the GPU's time is measured.
  double seconds(const std::function<void(Stream)>& work);

  /// The median time of one cudaMemcpyAsync or memcpy of the request's bytes.
  double ceiling_seconds();

 private:
  void plain_copy(Stream stream);

  Device device_;
  gpu::Buffer source_;
  gpu::Buffer destination_;
  std::optional<gpu::OwnedStream> stream_;
};

}  // namespace kvferry::bench
