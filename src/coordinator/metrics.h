#pragma once

#include <mutex>
#include <string>

#include "core/protocol/coordinator_machine.h"
#include "metrics/server.h"
#include "net/token.h"

namespace kvferry::coordinator {

/// The coordinator's HTTP pages. Its functions belong to the coordinator's thread.
class Metrics {
 public:
  Metrics(const std::string& address, net::Key key)
      : key_(std::move(key)), server_(address, [this](bool /*stalled*/) { return page(); }) {}

  /// Due at `next_timer`. It is also the sign of life.
  void refresh(core::Time now, const core::CoordinatorMachine& machine, bool unconfirmed);
  core::Time next_timer() const { return next_refresh_; }

 private:
  std::string page() const;

  const net::Key key_;
  core::Time next_refresh_;
  mutable std::mutex mutex_;
  core::Status roll_;
  std::array<int64_t, core::CoordinatorMachine::kOutcomeKinds> outcomes_{};
  bool unconfirmed_ = false;
  metrics::Server server_;
};

}  // namespace kvferry::coordinator
