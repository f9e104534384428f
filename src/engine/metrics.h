#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string>

#include "engine/settings.h"
#include "metrics/outcome_counts.h"

namespace kvferry::engine {

/// A transfer waits until its first chunk is copied. The other stages are those of a chunk.
enum class Stage : uint8_t { kWaiting, kGather, kWire, kScatter };

/// What a node's thread counts, and any other may read.
struct Metrics {
  std::atomic<double> payload_bytes = 0;
  std::atomic<double> wire_bytes = 0;
  std::atomic<double> chunks = 0;
  std::atomic<double> path_fallbacks = 0;
  std::array<std::atomic<double>, 4> stage_seconds{};
  metrics::OutcomeCounts outcomes;
  std::atomic<int64_t> pending_transfers = 0;
  std::atomic<int64_t> staging_in_use = 0;

  /// In Prometheus's format.
  std::string page(const Settings& settings) const;
};

/// Adds its lifetime to a stage's time, and shows it to a profiler as an NVTX range.
class StageTimer {
 public:
  StageTimer(Metrics& metrics, Stage stage);
  ~StageTimer();
  StageTimer(const StageTimer&) = delete;
  StageTimer& operator=(const StageTimer&) = delete;

 private:
  std::atomic<double>& seconds_;
  core::Time start_;
  uint64_t range_;
};

}  // namespace kvferry::engine
