#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "core/protocol/node.h"
#include "engine/copier.h"
#include "engine/link_gauge.h"
#include "engine/metrics.h"
#include "transport/peers.h"

namespace kvferry::engine {

/// Takes chunks through gather, wire and scatter as a node's state machine asks, and tells it what
/// came of each step. It belongs to the node's thread.
class Conveyor {
 public:
  Conveyor(net::EventLoop& loop, const transport::NodeResources& node, core::Node& machine,
           transport::Peers& peers, Metrics& metrics);

  void perform(core::action::Copy copy);
  void perform(const core::action::Carry& carry);
  void perform(const core::action::Withdraw& withdraw);
  /// Lets go of chunks for which the machine's last actions had no next step.
  void after_actions();

  void on_carried(core::NodeId peer, const transport::Carried& carried);
  void on_peer_up(const core::Hello& peer, const core::Paths& paths);
  void on_peer_down(core::NodeId peer) { gauges_.erase(peer); }

  transport::Activity poll();

 private:
  bool sends() const { return node_.hello.shard.role == core::Role::kSender; }
  std::span<std::byte> slot(core::StagingSlot staging) const;
  /// Returns why the job must not run.
  std::optional<core::Failure> prepare(CopyJob& job, const transport::Connection& connection);
  bool should_compress(const core::Hello& peer) const;
  core::Failure corruption(const CopyJob& job, std::string_view what) const;
  void finish(const CopyJob& job, std::optional<core::Failure> failure);
  void let_go(core::NodeId peer, const transport::Chunk& chunk);

  const transport::NodeResources& node_;
  core::Node& machine_;
  transport::Peers& peers_;
  Metrics& metrics_;
  std::map<core::ChunkKey, StageTimer> stages_;
  /// Between a step's end and the action that starts the next.
  std::map<core::ChunkKey, transport::Carried> between_steps_;
  std::unordered_map<core::NodeId, LinkGauge> gauges_;
  HostCopier host_;
  std::optional<GpuCopier> gpu_;
};

}  // namespace kvferry::engine
