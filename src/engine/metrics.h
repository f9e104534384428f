#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "engine/settings.h"
#include "engine/traffic.h"

namespace kvferry::engine {

/// A transfer waits until its first chunk is copied. The other stages are those of a chunk.
enum class Stage : uint8_t { kWaiting, kGather, kWire, kScatter };

/// Whether a node should be given work. Safe to use from any thread.
class Readiness {
 public:
  void set_draining();
  /// Why it has no coordinator, as coordinator::Client says it.
  void set_trouble(const std::optional<core::Failure>& trouble);

  struct Verdict {
    /// "ready", "draining", "refused" or "unreachable".
    std::string_view state;
    /// Unless it is ready. It begins with the state.
    std::optional<std::string> reason = {};
  };
  Verdict verdict() const;

 private:
  mutable std::mutex mutex_;
  bool draining_ = false;
  std::optional<core::Failure> trouble_{
      {ErrorCode::kUnreachable, "no coordinator has answered yet"}};
};

/// What a node's thread counts, and any other may read.
struct Metrics {
  Traffic traffic;
  Readiness readiness;
  std::atomic<double> chunks = 0;
  std::atomic<double> path_fallbacks = 0;
  std::array<std::atomic<double>, 4> stage_seconds{};
  std::atomic<int64_t> pending_transfers = 0;
  std::atomic<int64_t> staging_in_use = 0;

  /// In Prometheus's format.
  std::string page(const Settings& settings, const TransferTable& table, bool stalled) const;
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
