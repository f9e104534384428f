#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/protocol/node_machine.h"
#include "net/link.h"

namespace kvferry::coordinator {

/// Keeps a node linked to whichever of its coordinators serves, and tells it what comes of that. It
/// belongs to the node's thread.
class Client {
 public:
  /// Gets why the node has no coordinator, as kRefused or kUnreachable, or nothing when it has one.
  using Observer = std::function<void(const std::optional<core::Failure>&)>;

  Client(net::EventLoop& loop, std::vector<net::Address> addresses, net::Key key,
         core::NodeMachine& node, Observer observer);
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;

  void send(const core::Message& message);
  /// Gives a silent link up and tries the next address.
  void reconnect();
  /// Gives the link up for good.
  void stop();

  void on_timer(core::Time time);
  core::Time next_timer() const { return timer_; }

 private:
  void dial();
  void move_on();
  void greet();
  void on_message(const core::Message& message);
  void on_down(const core::Failure& failure);

  net::EventLoop& loop_;
  std::vector<net::Address> addresses_;
  net::Key key_;
  core::NodeMachine& node_;
  Observer observer_;

  std::optional<net::Link> link_;
  size_t current_ = 0;
  size_t failed_dials_ = 0;
  /// A standby's closed port says less than the leader's refusal, so this many are not passed on.
  size_t muted_dials_ = 0;
  bool welcomed_ = false;
  bool warned_ = false;
  core::Duration pause_{};
  core::Time timer_;  // to dial, or to give up waiting for the welcome
};

}  // namespace kvferry::coordinator
