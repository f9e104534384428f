#pragma once

#include <vector>

#include "core/protocol/receive_pipeline.h"
#include "core/protocol/send_pipeline.h"

namespace kvferry::core {

/// All that a node decides, from its first handshake to its closing.
///
/// It does no I/O and reads no clock. One thread sets the time, gives each event to the part that
/// it is for, and carries out the actions.
class NodeMachine final : private Links::Observer, private Channels::Observer {
 public:
  explicit NodeMachine(NodeConfig config) : node_{std::move(config)} {}
  virtual ~NodeMachine() = default;
  NodeMachine(const NodeMachine&) = delete;
  NodeMachine& operator=(const NodeMachine&) = delete;

  const Hello& hello() const { return node_.hello; }
  int32_t buffers_in_use() const { return buffers_.in_use(); }

  Links& links() { return links_; }
  Channels& channels() { return channels_; }
  Claims& claims() { return claims_; }
  SendPipeline& sending() { return sending_; }
  ReceivePipeline& receiving() { return receiving_; }

  /// The time at which the events that follow happen.
  void set_time(Time now) { node_.now = now; }
  /// Acts on deadlines and leases. Call it after the messages that are waiting, not before.
  void on_timer();
  Time next_timer() const;
  void on_copied(ChunkKey key, const Copied& copied);

  /// Also grants and starts whatever chunks the events since the last call have made room for.
  std::vector<Action> take_actions();

  /// Lets claims run for up to `drain`, cancels the rest, and parts from its peers. None may start.
  void close(Duration drain);
  /// Every claim has ended, and what is left of links and channels is not worth waiting for.
  bool closed() const { return phase_ == Phase::kClosed; }

 private:
  enum class Phase : uint8_t { kServing, kDraining, kCancelling, kParting, kClosed };

  void advance_closing();

  void on_peer_up(NodeId node) override { receiving_.approach(node); }
  void on_peer_down(NodeId node, LinkId link, const Failure& failure) override;
  void on_peer_message(LinkId link, const Message& message) override;
  void on_paths_found(const Peer& sender) override { receiving_.approach(sender.hello.node); }
  void on_paths_lost(const Peer& sender, const Failure& failure) override;
  void on_carried(ChunkKey key, const Carried& carried) override;

  NodeContext node_;
  StagingBuffers buffers_{node_.buffers, node_.hello.shard.role};
  Links links_{node_, *this};
  Channels channels_{node_, links_, *this};
  Claims claims_{node_, links_};
  SendPipeline sending_{node_, links_, channels_, claims_, buffers_};
  ReceivePipeline receiving_{node_, links_, channels_, claims_, buffers_};
  bool sends_first_ = false;
  Phase phase_ = Phase::kServing;
  Time phase_deadline_ = Time::max();
};

}  // namespace kvferry::core
