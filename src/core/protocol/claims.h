#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "core/protocol/early_binds.h"
#include "core/protocol/links.h"

namespace kvferry::core {

struct ClaimState;

/// A claim's tie to one claim of one peer.
struct Binding {
  PeerPtr peer;
  /// `kUnknownClaim` until a sender that was named has answered.
  ClaimId claim{};
  /// The receiver has all that it wants from the sender. Neither needs the other any more.
  bool settled = false;
  /// Something is ready for the receiver, and has not landed.
  bool moving = false;
};

/// What the send and the receive pipeline each do for their claims.
class Pipeline {
 public:
  /// A message whose route names this live claim and the peer that it came from.
  virtual void on_routed(ClaimState& claim, const PeerPtr& peer, const Route& route,
                         const Message& message) = 0;
  /// The coordinator's Pair or Unneeded.
  virtual void on_advice(ClaimState& claim, const Message& message) = 0;
  /// A peer of a standing claim has failed it, or is lost.
  virtual void on_peer_failed(ClaimState& claim, const Peer& peer, const Failure& failure) = 0;
  /// The claim is done or has failed: drop what belongs to it, and launch nothing more for it.
  virtual void stop(ClaimState& claim) = 0;
  /// What a claim that has met all its peers is waiting for, to explain a timeout.
  virtual std::string awaited(const ClaimState& claim) const = 0;

 protected:
  ~Pipeline() = default;
};

/// One offer or reservation, from its start to its end.
struct ClaimState {
  Pipeline* pipeline = nullptr;
  Role role{};
  ClaimId id{};
  std::string request;
  /// By group.
  std::vector<SlotTable> slots;
  std::vector<Want> wants = {};
  /// A standing offer or a fetch. It outlives its peers' failures, and its own is its alone.
  bool standing = false;
  Origin origin = {};
  /// How the latest holder has failed a fetch.
  std::optional<Failure> last_loss = {};

  Time started = {};
  Time deadline = {};
  std::vector<Binding> bindings = {};
  int64_t shares = 0;
  int32_t running_copies = 0;
  /// Its end is decided, and only waits for its copies.
  bool stopped = false;
  std::optional<Failure> failure = {};
  Report report = {};
  /// Senders that have offered, and from which no path is open yet.
  std::vector<NodeId> unreached = {};
  /// It runs while there is one of those, or any binding is moving.
  Stopwatch moving = {};
  int32_t moving_bindings = 0;
  Payload payload = {};
  std::vector<int32_t> num_tokens = {};

  bool has_all_peers() const;
  /// A sender that it has named, if that has yet to answer.
  const Peer* silent_peer() const;
  Binding* binding_to(NodeId peer);
};

/// The life of a node's claims, whichever side they are on: telling the coordinator of them,
/// binding them to peers, their deadlines, and spreading their failure.
class Claims {
 public:
  Claims(NodeContext& node, Links& links) : node_(node), links_(links) {}

  size_t size() const { return claims_.size(); }
  /// Ends a transfer here and, through its peers and the coordinator, everywhere.
  void fail(ClaimId id, const Failure& failure);
  void fail_all(const Failure& failure);
  void cancel(const std::string& request);
  void extend(const std::string& request, Duration duration);
  /// What a cancel on this node tells the others.
  Failure cancellation() const;

  void on_coordinator_up();
  void on_coordinator_down(std::string reason);
  void on_coordinator_message(const Message& message);
  void leave_coordinator();
  /// Tells this coordinator, and every later one, that no more claims will start.
  void announce_draining();

  void on_routed(LinkId link, const Route& route, const Message& message);
  /// Fails the claims, of that side or sides, that still need the peer.
  void on_peer_lost(LinkId link, Role role, const Failure& failure);
  void on_timer();
  Time next_timer() const;

  // For the pipelines.
  /// The request has no other claim on this node.
  void start(ClaimState claim, Duration timeout);
  /// Tells the coordinator of a claim as it is now, but not of its pages.
  void announce(const ClaimState& claim);
  /// Null once it has stopped.
  ClaimState* live(ClaimId id);
  /// Why a claim cannot be bound to a peer. With kDuplicate, the place is taken and all is well.
  std::optional<Failure> obstacle(const ClaimState& claim, const Peer& peer) const;
  Binding& bind(ClaimState& claim, PeerPtr peer, ClaimId theirs);
  /// For a standing claim, which goes on without. The peer is told `why`, if there is one.
  void unbind(ClaimState& claim, NodeId peer, const std::optional<Failure>& why);
  /// Ends the claim as done if that was the last binding that it needed.
  void settle(ClaimState& claim, Binding& binding);
  void complete(ClaimState& claim);
  void fail_protocol(ClaimState& claim, const Peer& peer, std::string_view what);

  // The claim's report.
  void name_peer(ClaimState& claim, const std::string& instance);
  void set_moving(ClaimState& claim, Binding& binding, bool moving);
  /// After a change to `unreached`.
  void update_clock(ClaimState& claim);
  void count(ClaimState& claim, Binding& binding, const Landed& chunk, bool still_moving);

  /// Sends a message of the claim's to the one that it is bound to.
  template <typename Body>
  void send(const ClaimState& claim, const Binding& binding, Body body) {
    body.route = {{node_.hello.node, claim.id}, {binding.peer->hello.node, binding.claim}};
    links_.send(binding.peer->link, std::move(body));
  }

  /// A copy of a region of the claim's slots. The claim will not end before `finish_copy`.
  action::Copy begin_copy(ClaimState& claim, const Peer& peer, ChunkKey key, BufferId buffer,
                          const Region& region, const Path& path);
  /// Whether a path should carry a region from or to the claim's pages: they lie in runs so long
  /// that a copy would only be a further pass over memory.
  bool suits_pages(const ClaimState& claim, const Peer& peer, const Region& region,
                   const Path& path) const;
  /// Returns the claim if it is still live.
  ClaimState* finish_copy(ClaimId id, const std::optional<Failure>& failure);

  void report_pages(const ClaimState& claim, int32_t group, const Blocks& slots);

 private:
  /// A Cancel or an Extend. A coordinator may die before it has passed one on, so the next is told
  /// again, until one has been heard from a lease later.
  struct Word {
    Time said;
    Message message;
  };

  // claims.cpp
  ClaimState* find(const std::string& request);
  void abort(const ClaimState& claim, const Binding& binding, const Failure& failure);
  void on_early(LinkId link, const Message& message);
  void on_peer_failed(ClaimState& claim, const Binding& binding, const Failure& failure);
  void wind_down(ClaimState& claim);
  void end(ClaimState& claim);
  void set_deadline(ClaimState& claim, Time deadline);
  void extend_here(ClaimState* claim, Duration duration);
  Failure timeout_of(const ClaimState& claim) const;
  /// In the order of their numbers.
  std::vector<ClaimId> live_claims() const;

  // claims_report.cpp
  /// Says whether the claim as a whole has begun or ceased to move.
  bool mark_moving(ClaimState& claim, Binding& binding, bool moving);
  Outcome outcome_of(const ClaimState& claim) const;

  // claims_coordinator.cpp
  void announce_with_pages(const ClaimState& claim);
  void tell_coordinator(Message message);
  void remember(Message message);
  void on_fail(ClaimState& claim, const Fail& failed);
  void check_coordinator();

  NodeContext& node_;
  Links& links_;
  std::unordered_map<ClaimId, ClaimState> claims_;
  std::unordered_map<std::string, ClaimId> by_request_;
  std::unordered_map<LinkId, std::unordered_set<ClaimId>> bound_;  // the live ones
  std::set<std::pair<Time, ClaimId>> deadlines_;
  std::map<ClaimId, Failure> recent_failures_;  // for receivers whose Bind comes too late

  EarlyBinds early_;

  std::optional<Lease> coordinator_;  // set while the link is up
  std::string coordinator_trouble_ = "no answer yet";
  std::deque<Word> words_;
  bool draining_ = false;
};

}  // namespace kvferry::core
