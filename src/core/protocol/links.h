#pragma once

#include <array>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "core/protocol/lease.h"
#include "core/protocol/node_context.h"

namespace kvferry::core {

/// A node's one link to each peer: the handshake, the lease and the parting.
///
/// Whichever first has something to receive dials and says Hello, and the other answers. If both
/// dial at once, the link of the lower identity stays.
class Links {
 public:
  class Observer {
   public:
    virtual void on_peer_up(NodeId node) = 0;
    /// Once, for a link that was up or dialled.
    virtual void on_peer_down(NodeId node, LinkId link, const Failure& failure) = 0;
    virtual void on_peer_message(LinkId link, const Message& message) = 0;

   protected:
    ~Observer() = default;
  };

  Links(NodeContext& node, Observer& observer) : node_(node), observer_(observer) {}

  /// Numbers a link that the listener has accepted.
  LinkId accept();
  void on_message(LinkId id, const Message& message);
  void on_down(LinkId id, const Failure& failure);
  /// What was accepted has turned out to be no control link.
  void forget(LinkId id) {
    if (links_.contains(id)) discard(id);
  }
  void on_timer();
  Time next_timer() const { return timers_.empty() ? Time::max() : timers_.begin()->first; }

  /// Does nothing if that node has a link.
  void dial(NodeId node, const std::string& address);
  /// Does nothing unless the link is up.
  void send(LinkId id, Message message);
  void drop_all(const Failure& failure);

  /// Null unless the link is up, and the two can have this node in that role.
  PeerPtr peer(LinkId id, Role role) const;
  PeerPtr peer(NodeId node, Role role) const;
  /// The ranks of an instance that this node can receive from, the latest to be met first.
  std::vector<PeerPtr> senders_of(const std::string& instance) const;

  /// The peer may map this node's pools from now on, until it says Leave or the link goes down.
  void lend_pools(LinkId id) { links_.at(id).lent = true; }
  bool lends_pools() const;
  /// A link outlasts the channels through which this node may have mapped the peer's memory.
  void count_mappings(LinkId id, int change);
  bool empty() const { return links_.empty(); }

 private:
  enum class State : uint8_t { kDialled, kAccepted, kParked, kUp, kClosing };

  struct Link {
    State state{};
    /// While it is dialled, only the identity and the address.
    Hello theirs = {};
    std::array<PeerPtr, 2> peers = {};  // by this node's role
    std::optional<Lease> lease = {};
    Time timer = {};  // its key in `timers_`
    bool used = false;
    bool lent = false;
    int mappings = 0;
  };

  LinkId add(State state);
  void set_timer(LinkId id, Time time);
  void on_hello(LinkId id, const Hello& hello);
  void on_rival(LinkId id, LinkId rival);
  void bring_up(LinkId id);
  void note_use(LinkId id, Link& link, const Message& message);
  /// `why` is what the other end is told, if it is to be.
  void drop(LinkId id, const Failure& failure, const std::optional<Failure>& why);
  void discard(LinkId id);
  void part(LinkId id);
  void say_hello(LinkId id);

  NodeContext& node_;
  Observer& observer_;
  std::map<LinkId, Link> links_;
  std::map<NodeId, LinkId> current_;  // dialled or up
  std::map<NodeId, LinkId> parked_;
  std::set<std::pair<std::string, LinkId>> by_instance_;  // those that are up
  std::set<std::pair<Time, LinkId>> timers_;
  uint64_t links_made_ = 0;
  uint64_t dials_ = 0;
};

}  // namespace kvferry::core
