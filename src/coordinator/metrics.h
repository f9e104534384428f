#pragma once

#include <mutex>
#include <string>

#include "core/protocol/status.h"
#include "metrics/outcome_counts.h"
#include "metrics/server.h"

namespace kvferry::coordinator {

/// The coordinator's /metrics and /healthz. Its functions belong to the coordinator's thread.
class Metrics {
 public:
  explicit Metrics(const std::string& address) : server_(address, [this] { return page(); }) {}

  void count(const std::optional<core::Failure>& outcome) { outcomes_.count(outcome); }
  /// Due at `next_timer`. It is also the sign of life.
  void refresh(core::Time now, std::vector<core::NodeStatus> nodes);
  core::Time next_timer() const { return next_refresh_; }

 private:
  std::string page() const;

  core::Time next_refresh_;
  metrics::OutcomeCounts outcomes_;
  mutable std::mutex mutex_;
  std::vector<core::NodeStatus> nodes_;
  metrics::Server server_;
};

}  // namespace kvferry::coordinator
