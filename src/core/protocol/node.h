#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "core/protocol/actions.h"
#include "core/protocol/lease.h"
#include "core/protocol/peer.h"

namespace kvferry::core {

struct NodeConfig {
  Hello hello;
  ByLane<int32_t> staging_slots{};
  /// By group. Only for telling people which pages a claim covers.
  std::vector<int64_t> page_sizes;
};

/// What the sender's and the receiver's state machines share: links and their leases, the life of a
/// claim, binding it to peers, and spreading its failure.
///
/// It does no I/O and reads no clock. One thread sets the time, feeds it events and carries out its
/// actions.
class Node {
 public:
  explicit Node(NodeConfig config);
  virtual ~Node() = default;
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  const Hello& hello() const { return config_.hello; }
  size_t pending_transfers() const { return claims_.size(); }
  /// Whether a claim's end is decided. Its copies that have not begun need only be reported.
  bool has_stopped(ClaimId claim) const { return claims_.at(claim).stopped; }
  int32_t staging_in_use() const { return staging_.in_use(); }

  /// Also grants and starts whatever chunks the events since the last call have made room for.
  std::vector<Action> take_actions();

  /// The time at which the events that follow happen.
  void set_time(Time now) { now_ = now; }
  /// Acts on deadlines and leases. Call it after the messages that are waiting, not before.
  void on_timer();
  Time next_timer() const;

  void on_coordinator_up();
  void on_coordinator_down(std::string reason);
  void on_coordinator_message(const Message& message);

  void on_peer_up(const Hello& theirs, Paths paths);
  void on_peer_down(NodeId id, const Failure& failure);
  void on_peer_message(NodeId from, const Message& message);

  virtual void on_copied(ChunkKey key, const Copied& copied) = 0;
  virtual void on_carried(ChunkKey key, bool whole) = 0;

  /// Ends a transfer here and, through its peers and the coordinator, everywhere.
  void fail(ClaimId claim, const Failure& failure);
  void fail_all(const Failure& failure);
  void cancel(const std::string& request);
  void extend(const std::string& request, Duration duration);
  /// What a cancel on this node tells the others.
  Failure cancellation() const;

 protected:
  /// A claim's tie to one claim of one peer.
  struct Binding {
    std::shared_ptr<const Peer> peer;
    ClaimId claim{};
    /// The receiver has all that it wants from the sender. Neither needs the other any more.
    bool settled = false;
  };

  /// One transfer, from its claim to its end.
  struct ClaimState {
    ClaimId id{};
    std::string request;
    Time started;
    Time deadline;
    std::vector<Want> wants;
    /// By group, a slot for each token; negative where there is none.
    std::vector<std::vector<int32_t>> slots;
    std::vector<Binding> bindings;
    int64_t shares = 0;
    int32_t running_copies = 0;
    /// Its end is decided, and only waits for its copies.
    bool stopped = false;
    std::optional<Failure> failure;
    Report report;
    Payload payload;

    bool has_all_peers() const;
    Binding* binding_to(NodeId peer);
  };

  /// A message whose route names a live claim of this node's and the peer that it came from.
  virtual void on_routed(ClaimState& flow, const std::shared_ptr<const Peer>& peer,
                         const Route& route, const Message& message) = 0;
  virtual void on_pair(ClaimState& /*flow*/, const Pair& /*pair*/) {}
  virtual void on_unneeded(ClaimState& /*flow*/, const Unneeded& /*unneeded*/) {}
  virtual void after_peer_up(const std::shared_ptr<const Peer>& /*peer*/) {}
  virtual void after_peer_down(NodeId peer, const Failure& failure) = 0;
  /// The flow has ended or failed: drop what belongs to it, and launch nothing more for it.
  virtual void stop(ClaimState& flow) = 0;
  virtual void pump() = 0;
  /// What a flow that has met all its peers is waiting for, to explain a timeout.
  virtual std::string awaited(const ClaimState& flow) const = 0;

  ClaimState& start(ClaimId claim, std::string request, Duration timeout, std::vector<Want> wants,
                    std::vector<std::vector<int32_t>> slots);
  /// Null once it has stopped.
  ClaimState* live(ClaimId claim);
  std::shared_ptr<const Peer> find_peer(NodeId id) const;

  /// Why a flow cannot be tied to a peer. With kDuplicate, the place is taken and the flow is well.
  std::optional<Failure> obstacle(const ClaimState& flow, const Peer& peer) const;
  Binding& tie(ClaimState& flow, std::shared_ptr<const Peer> peer, ClaimId claim);
  /// Ends the flow as done if that was the last binding that it needed.
  void settle(ClaimState& flow, Binding& binding);
  void complete(ClaimState& flow);
  void fail_protocol(ClaimState& flow, const Peer& peer, std::string_view what);

  /// `peer_slots` is by token, and only for the direct lane.
  void start_copy(ClaimState& flow, ChunkKey key, StagingSlot slot, const Plan& plan,
                  const Region& region, std::span<const int32_t> peer_slots = {});
  /// Returns the flow if it is still live.
  ClaimState* finish_copy(ClaimId claim, const std::optional<Failure>& failure);
  /// The chunk's flow has stopped, so no deadline waits for its Carry. If the peer's data path then
  /// moves nothing for a lease, the link is dropped to get the staging slot back.
  void abandon(ChunkKey key);
  void note_carried(ChunkKey key, bool whole);
  static void count_chunk(ClaimState& flow, const Peer& peer, const Region& region,
                          int64_t wire_bytes);
  static void count_bytes(ClaimState& flow, const std::string& path, int64_t payload, int64_t wire);

  void report_pages(const ClaimState& flow, int32_t group, std::span<const int32_t> slots);
  std::vector<int32_t> pages_of(int32_t group, std::span<const int32_t> slots) const;

  Route route_to(const ClaimState& flow, const Binding& binding) const;
  void send(NodeId peer, Message message);
  void emit(Action action) { actions_.push_back(std::move(action)); }

  const Shard& shard() const { return config_.hello.shard; }
  const std::string& name() const { return name_; }
  StagingSlots& staging() { return staging_; }

 private:
  struct Link {
    std::shared_ptr<const Peer> peer;
    Lease lease;
    Time timer;  // its key in `link_timers_`, at or before the lease's next timer
    /// Live flows with a binding to this peer.
    std::unordered_set<ClaimId> tied = {};
    std::set<ChunkId> abandoned = {};
    Time stuck_since = {};
  };

  /// A Cancel or an Extend. A coordinator may die before it has passed one on, so the next is told
  /// again, until one has been heard from a lease later.
  struct Word {
    Time said;
    Message message;
  };

  // node.cpp
  void wind_down(ClaimState& flow);
  void end(ClaimState& flow);
  void set_deadline(ClaimState& flow, Time deadline);
  void extend_here(const std::string& request, Duration duration);
  Failure timeout_of(const ClaimState& flow) const;
  /// In the order of their numbers.
  std::vector<ClaimId> live_claims() const;

  // node_coordinator.cpp
  void announce(const ClaimState& flow);
  void tell_coordinator(Message message);
  void remember(Message message);
  void on_fail(ClaimState& flow, const Fail& fail);
  void check_coordinator();

  // node_links.cpp
  void check_links();
  void hang_up(NodeId peer, const Failure& failure);
  void turn_away(const Route& route);
  std::string silence() const;

  NodeConfig config_;
  std::string name_;
  Time now_;
  std::vector<Action> actions_;
  StagingSlots staging_;

  std::unordered_map<ClaimId, ClaimState> claims_;
  std::unordered_map<std::string, ClaimId> by_request_;
  std::set<std::pair<Time, ClaimId>> deadlines_;
  std::map<ClaimId, Failure> recent_failures_;  // for receivers whose Bind comes too late

  std::map<NodeId, Link> links_;
  std::set<std::pair<Time, NodeId>> link_timers_;

  std::optional<Lease> coordinator_;  // set while the link is up
  std::string coordinator_trouble_ = "no answer yet";
  std::deque<Word> words_;
};

}  // namespace kvferry::core
