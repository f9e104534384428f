#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "core/protocol/node_machine.h"
#include "engine/metrics.h"
#include "transport/transports.h"

namespace kvferry::engine {

/// The transports' channels: does to them what the machine asks, and tells it what they report.
/// Only those that have work are polled. It belongs to the node's thread.
class ChannelTable {
 public:
  ChannelTable(net::EventLoop& loop, const transport::NodeResources& node,
               transport::Transports transports, core::Channels& machine, Metrics& metrics)
      : loop_(loop),
        node_(node),
        transports_(std::move(transports)),
        machine_(machine),
        metrics_(metrics) {}

  void open(const core::action::OpenChannel& request, const net::Way& way);
  void accept(net::Socket& socket);
  void perform(core::action::ToChannel& signal);
  void perform(const core::action::Carry& carry);
  void perform(const core::action::Withdraw& withdraw);
  void perform(const core::action::Consumed& consumed);
  void perform(const core::action::CloseChannel& close);

  std::shared_ptr<const transport::MappedPools> pools(core::ChannelKey key) const {
    return entries_.at(key).channel->pools();
  }

  transport::Activity poll();

 private:
  struct Entry {
    core::action::OpenChannel request;
    net::Way way;
    transport::Outbox outbox = {};
    /// Null until its turn to open, and if that fails.
    std::unique_ptr<transport::Channel> channel = {};
    std::vector<std::string> early_signals = {};
    std::map<core::ChunkId, StageTimer> wire_timers = {};
    bool due = false;
    bool closing = false;
    bool fault_deferred = false;
  };

  void open_next();
  Entry& schedule(core::ChannelKey key);
  template <typename Call>
  void call(core::ChannelKey key, Call method);
  /// Says whether there was anything to report.
  bool report(core::ChannelKey key, Entry& entry);

  net::EventLoop& loop_;
  const transport::NodeResources& node_;
  transport::Transports transports_;
  core::Channels& machine_;
  Metrics& metrics_;
  std::map<core::ChannelKey, Entry> entries_;
  std::deque<core::ChannelKey> unopened_;
  std::vector<core::ChannelKey> due_;
  std::vector<core::ChannelKey> polling_;
};

}  // namespace kvferry::engine
