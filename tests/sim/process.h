#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "core/protocol/node_machine.h"
#include "sim/network.h"
#include "sim/pages.h"

namespace kvferry::sim {

class World;

/// One life of one rank: the production machine, and stand-ins for the caller, the sockets, the
/// copies and the transports around it, which check every action.
class Process final : public Host {
 public:
  Process(World& world, int station);

  core::NodeId id() const { return node_->hello().node; }
  int station() const { return index_; }
  /// It holds no transfer and no buffer.
  bool idle() const;
  /// Its pool stays mapped in its peers, with nothing of use in it.
  void lose_memory();

  // What its caller does.
  void start(int request);
  void cancel(int request);
  void extend(int request, Duration duration);
  /// Its station is empty for `pause` afterwards.
  void close(Duration drain, Duration pause);
  /// As a coordinator would that has mixed up its table.
  void pair_blindly(const Process& sender);

  void on_message(Connection& connection, const core::Message& message) override;
  void on_closed(Connection& connection) override;
  void on_timer() override;

 private:
  struct Transfer {
    int request = 0;
    Role role{};
    /// By the shard's groups, one for every token.
    std::vector<std::vector<int32_t>> slots;
    /// By when it must have ended, on a clock that stops while the process is paused.
    Duration due{};
    bool ended = false;
    bool writable = false;
    uint32_t arrived_layers = 0;  // a bit for each
    /// The claims to which a receiver has sent a Bind.
    std::vector<core::ClaimRef> bound;
    /// Of the chunks that it was told have landed.
    int64_t landed_bytes = 0;
  };

  /// A Carry that has yet to be answered.
  struct Carrying {
    uint64_t serial = 0;
    core::action::Carry request;
    bool begun = false;
    bool doomed = false;  // its answer is on the way, and is false
  };

  /// What a sender's transport tells the receiver's, which then reads the buffer.
  struct Parcel {
    Process* sender = nullptr;
    core::NodeId receiver{};
    Carrying carrying;
  };

  struct Channel {
    const Transport* transport = nullptr;
    Process* peer = nullptr;
    /// The copies that read the sender's pool through it.
    int readers = 0;
    bool closing = false;
  };

  // process.cpp: the caller
  core::NodeMachine& node();
  core::SendPipeline& sender() { return node().sending(); }
  core::ReceivePipeline& receiver() { return node().receiving(); }
  Transfer& transfer(core::ClaimId claim) { return transfers_.at(core::number(claim) - 1); }
  Duration time_awake() const { return network_.now() - time_paused; }
  void act();
  void act_now();
  void offer(core::ClaimId claim);
  void push(core::ClaimId claim, size_t index);
  void reserve(core::ClaimId claim);
  void allow_until(const std::string& request, Duration duration);
  int64_t check_layer(const Transfer& arrived, int layer);
  void perform(const core::action::Reserved& reserved);
  void perform(const core::action::LayersArrived& arrived);
  void perform(const core::action::Progress& progress);
  void perform(const core::action::End& end);
  void perform(const core::action::Note& note);

  // process_links.cpp: the control links
  void join();
  void rejoin();
  std::optional<core::LinkId> link_of(Connection& connection);
  void check_route(const Process& other, const core::Message& message);
  void perform(core::action::ToCoordinator& action);
  void perform(const core::action::Reconnect& action);
  void perform(const core::action::StopListening& action);
  void perform(const core::action::Dial& dial);
  void perform(core::action::ToPeer& action);
  void perform(const core::action::CloseLink& close);

  // process_chunks.cpp: copies and channels
  Duration work_time();
  std::vector<Stamp>& staged(core::BufferId buffer) {
    return staging_[buffer.staging].at(buffer.index + 1);
  }
  bool move_cells(const core::action::Copy& copy, Process* lender);
  void finish_copy(core::ChunkKey key, const core::Copied& copied);
  void on_parcel(const Parcel& parcel);
  void acknowledge(const Parcel& parcel);
  void answer(core::ChunkKey key, uint64_t serial, const Parcel* arrived);
  void doom(Carrying& carrying);
  bool breaks(core::ChannelKey key);
  void finish_closing(core::ChannelKey key);
  void perform(const core::action::OpenChannel& open);
  void perform(const core::action::ToChannel& /*signal*/) {}
  void perform(const core::action::CloseChannel& close);
  void perform(core::action::Copy& copy);
  void perform(const core::action::Recall& recall);
  void perform(const core::action::Carry& carry);
  void perform(const core::action::Withdraw& withdraw);
  void perform(const core::action::Consumed& /*consumed*/) {}

  World& world_;
  Network& network_;
  Random& random_;
  const Scenario& scenario_;
  int index_;
  const Station& station_;
  std::unique_ptr<core::NodeMachine> node_;

  Pages pages_;
  std::deque<Transfer> transfers_;  // by claim, from 1
  core::ByStaging<std::vector<std::vector<Stamp>>> staging_;
  std::map<core::ChunkKey, Carrying> carries_;
  uint64_t carries_begun_ = 0;
  std::map<core::ChunkKey, core::action::Copy> copies_;
  std::map<core::ChannelKey, Channel> channels_;

  Connection* coordinator_ = nullptr;
  bool welcomed_ = false;
  bool listening_ = true;
  std::map<core::LinkId, Connection*> links_;
  std::optional<Duration> pause_after_closing_;
  /// It has closed, and told its caller that nobody maps its pool.
  bool pool_freed_ = false;
};

}  // namespace kvferry::sim
