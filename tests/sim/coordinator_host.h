#pragma once

#include <map>

#include "core/protocol/coordinator_machine.h"
#include "sim/network.h"

namespace kvferry::sim {

/// One life of the coordinator.
class CoordinatorHost final : public Host {
 public:
  explicit CoordinatorHost(Network& network);

  /// Its table lists no pending claim.
  bool idle() const;

  void on_message(Connection& connection, const core::Message& message) override;
  void on_closed(Connection& connection) override;
  void on_timer() override;

 private:
  core::CoordinatorMachine& machine();
  void deliver();

  Network& network_;
  core::CoordinatorMachine machine_;
  std::map<core::LinkId, Connection*> links_;
};

}  // namespace kvferry::sim
