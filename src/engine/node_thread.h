#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>

#include "coordinator/client.h"
#include "engine/mailbox.h"
#include "engine/pipeline.h"
#include "engine/settings.h"
#include "engine/transfer_table.h"
#include "metrics/server.h"

namespace kvferry::engine {

/// All that a node's thread owns, and the loop that feeds its state machine and does what it says.
/// It is made, run and destroyed on that thread, with the node's GPU current.
class NodeThread final : private transport::PeerEvents {
 public:
  /// Throws std::runtime_error if it cannot listen, take its staging or start its transport.
  NodeThread(const Settings& settings, Mailbox& mailbox, TransferTable& table,
             const transport::Tap& tap);
  virtual ~NodeThread();
  NodeThread(const NodeThread&) = delete;
  NodeThread& operator=(const NodeThread&) = delete;

  /// Returns after a Close, when every transfer has ended.
  void run();
  /// Some receiver has not been seen to unmap this node's pools.
  bool lends_pools() const { return peers_.lends_pools(); }

 private:
  enum class Phase : uint8_t { kServing, kDraining, kCancelling, kParting };

  transport::Activity turn();
  void rest(transport::Activity activity);
  bool advance_closing();
  void admit(const std::shared_ptr<TransferState>& transfer);
  void obey(Command command);
  bool perform_actions();
  void perform(core::Action action, std::vector<core::action::End>& ends);
  void end(core::action::End end);
  core::Node& machine();

  void on_peer_up(const core::Hello& hello, const core::Paths& paths) override;
  void on_peer_down(core::NodeId peer, const core::Failure& failure) override;
  void on_peer_message(core::NodeId peer, const core::Message& message) override;
  void on_carried(core::NodeId peer, const transport::Carried& carried) override;

  Mailbox& mailbox_;
  TransferTable& table_;
  Metrics metrics_;
  net::EventLoop loop_;
  std::optional<net::Listener> listener_;
  transport::NodeResources node_;
  std::unique_ptr<core::Node> machine_;
  transport::Peers peers_;
  Conveyor conveyor_;
  coordinator::Client coordinator_;
  Fences fences_;
  std::unordered_map<core::ClaimId, std::shared_ptr<TransferState>> transfers_;
  std::unordered_map<core::ClaimId, StageTimer> waiting_;
  std::optional<metrics::Server> metrics_server_;

  Phase phase_ = Phase::kServing;
  core::Time phase_deadline_ = core::Time::max();
  core::Time last_busy_;
  core::Duration spin_time_;
};

}  // namespace kvferry::engine
