#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "bench/pool.h"

namespace kvferry::bench {

/// Stands in for a decode step, over weights that no cache holds. On a GPU it is a graph, and takes
/// about 10 ms on an H100. One thread at a time may use it.
class DecodeStep {
 public:
  static constexpr int kBlockBytes = 64 << 10;

  DecodeStep(Device device, Step kind);

  Step kind() const { return kind_; }
  /// Runs one step to its end, and returns the seconds that its caller waited.
  double run();

 private:
  Device device_;
  Step kind_;
  gpu::Buffer weights_;
  gpu::Buffer sink_;
  std::optional<gpu::OwnedStream> stream_;
  /// It owns what the graph's kernels use.
  std::function<void()> queue_kernels_;
  std::function<void()> replay_;
};

// These are for the current GPU.

/// Reads whole blocks of DecodeStep::kBlockBytes, and may write to `sink`.
void read_on_gpu(std::span<const std::byte> weights, uint32_t* sink, Stream stream);

/// A call that queues cuBLAS's matrix products with bf16 `weights`, of which there are 1 GiB.
std::function<void()> matrix_products(std::span<const std::byte> weights, Stream stream);
/// Why cuBLAS cannot be loaded, if it cannot.
std::optional<std::string> cublas_obstacle();

/// Captures what `queue` puts in the stream, and returns a call that queues it again as a graph.
std::function<void()> capture_graph(const std::function<void()>& queue, Stream stream);

}  // namespace kvferry::bench
