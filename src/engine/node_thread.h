#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>

#include "coordinator/client.h"
#include "engine/copies.h"
#include "engine/mailbox.h"
#include "engine/settings.h"
#include "engine/transfer_table.h"
#include "metrics/server.h"

namespace kvferry::engine {

/// All that a node's thread owns, and the loop that feeds its state machine and does what it says.
/// It is made, run and destroyed on that thread, with the node's GPU current.
class NodeThread {
 public:
  /// Throws std::runtime_error if it cannot listen, take its staging or start its transport.
  NodeThread(const Settings& settings, Mailbox& mailbox, TransferTable& table,
             const transport::Tap& tap);
  ~NodeThread();
  NodeThread(const NodeThread&) = delete;
  NodeThread& operator=(const NodeThread&) = delete;

  /// Returns after a Close, when every transfer has ended.
  void run();
  /// Some receiver has not been seen to unmap this node's pools.
  bool lends_pools() { return machine_.links().lends_pools(); }

 private:
  transport::Activity turn();
  void rest(transport::Activity activity);
  void expect_work();
  void admit(const std::shared_ptr<TransferState>& transfer);
  void obey(Command command);
  bool perform_actions();
  void perform(core::Action& action, std::vector<core::action::End>& ends);
  void begin_draining();
  void on_progress(core::action::Progress& progress);
  void end(core::action::End end);
  /// With its clock set.
  core::NodeMachine& machine();

  void accept(net::Link link);
  void dial(const core::action::Dial& request);
  net::Link::Callbacks callbacks_for(core::LinkId link);

  Mailbox& mailbox_;
  TransferTable& table_;
  Metrics metrics_;
  net::EventLoop loop_;
  std::optional<net::Listener> listener_;
  transport::NodeResources node_;
  net::Key key_;
  core::NodeMachine machine_;
  std::unordered_map<core::LinkId, net::Link> links_;
  ChannelTable channels_;
  Copies copies_;
  coordinator::Client coordinator_;
  Fences fences_;
  std::unordered_map<core::ClaimId, std::shared_ptr<TransferState>> transfers_;
  std::unordered_map<core::ClaimId, StageTimer> waiting_;
  std::optional<metrics::Server> metrics_server_;

  core::Time last_busy_;
  core::Time expecting_until_;
  core::Duration spin_time_;
};

}  // namespace kvferry::engine
