#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "core/protocol/receiver_machine.h"
#include "core/protocol/sender_machine.h"
#include "sim/network.h"
#include "sim/pages.h"

namespace kvferry::sim {

class World;

/// One life of one rank: a production state machine, and stand-ins for the caller, the engine and
/// the transport around it, which check every action.
class Process final : public Host {
 public:
  Process(World& world, int station);

  core::NodeId id() const { return node_->hello().node; }
  int station() const { return index_; }
  /// It holds no transfer and no staging slot.
  bool idle() const;
  /// Its pool stays mapped in its peers, with nothing of use in it.
  void lose_memory();

  // What its caller does.
  void start(int request);
  void cancel(int request);
  void extend(int request, Duration duration);
  /// As a coordinator would that has mixed up its table.
  void pair_blindly(const Process& sender);

  void on_message(Connection& connection, const core::Message& message) override;
  void on_closed(Connection& connection) override;
  void on_timer() override;

 private:
  struct Transfer {
    int request = 0;
    /// By the shard's groups, one for every token.
    std::vector<std::vector<int32_t>> slots;
    /// By when it must have ended, on a clock that stops while the process is paused.
    Duration due{};
    bool ended = false;
    bool writable = false;
    uint32_t arrived_layers = 0;  // a bit for each
    /// The claims to which a receiver has sent a Bind.
    std::vector<core::ClaimRef> bound;
  };

  /// A Carry that has yet to be answered.
  struct Carrying {
    uint64_t serial = 0;
    core::StagingSlot staging;
    bool begun = false;
    bool doomed = false;  // its answer is on the way, and is false
  };

  /// What a sender's transport tells the receiver's, which then reads the slot.
  struct Parcel {
    Process* sender = nullptr;
    core::NodeId receiver{};
    core::ChunkId chunk{};
    uint64_t serial = 0;
    core::StagingSlot staging;
  };

  // process.cpp: the caller
  core::Node& node();
  core::SenderMachine& sender() { return static_cast<core::SenderMachine&>(node()); }
  core::ReceiverMachine& receiver() { return static_cast<core::ReceiverMachine&>(node()); }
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
  void perform(const core::action::End& end);

  // process_links.cpp: the control links
  void join();
  void rejoin();
  void on_dialled(Connection& connection, core::NodeId expected);
  void link_up(Connection& connection);
  void give_up_dial(core::NodeId peer, Connection& connection, const char* reason);
  void drop_link(core::NodeId peer);
  void check_route(const core::Message& message);
  void perform(core::action::ToCoordinator& action);
  void perform(const core::action::Reconnect& action);
  void perform(core::action::ToPeer& action);
  void perform(const core::action::Dial& dial);
  void perform(const core::action::HangUp& hang_up);

  // process_chunks.cpp: copies and the data path
  Duration work_time();
  std::vector<Stamp>& staged(core::StagingSlot slot) { return staging_[slot.lane].at(slot.index); }
  void move_cells(const core::action::Copy& copy);
  void on_parcel(const Parcel& parcel);
  void acknowledge(const Parcel& parcel);
  void answer(core::ChunkKey key, uint64_t serial, bool whole);
  void doom(core::ChunkKey key, Carrying& carrying);
  void perform(core::action::Copy& copy);
  void perform(const core::action::Carry& carry);
  void perform(const core::action::Withdraw& withdraw);

  World& world_;
  Network& network_;
  Random& random_;
  const Scenario& scenario_;
  int index_;
  const Station& station_;
  std::unique_ptr<core::Node> node_;

  Pages pages_;
  std::deque<Transfer> transfers_;  // by claim, from 1
  core::ByLane<std::vector<std::vector<Stamp>>> staging_;
  std::map<core::ChunkKey, Carrying> carries_;
  uint64_t carries_begun_ = 0;

  Connection* coordinator_ = nullptr;
  bool welcomed_ = false;
  std::map<core::NodeId, Connection*> links_;
  std::map<core::NodeId, Connection*> dialling_;
  /// Every peer that it has had: a mapping outlives its link.
  std::map<core::NodeId, Process*> mapped_;
};

}  // namespace kvferry::sim
