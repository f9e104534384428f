#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "bench/pool.h"

namespace kvferry::bench {

/// Stands in for a decode step, which does little but read the weights: 32 passes over a buffer
/// that no cache holds. It takes about 10 ms on an H100. One thread at a time may use it.
class DecodeStep {
 public:
  static constexpr int kBlockBytes = 64 << 10;

  explicit DecodeStep(Device device);

  /// Runs one step to its end, and returns the seconds that it took.
  double run();

 private:
  Device device_;
  gpu::Buffer weights_;
  gpu::Buffer sink_;
  std::optional<gpu::OwnedStream> stream_;
};

/// Reads whole blocks of DecodeStep::kBlockBytes on the current GPU, and may write to `sink` there.
void read_on_gpu(std::span<const std::byte> weights, uint32_t* sink, Stream stream);

}  // namespace kvferry::bench
