#pragma once

#include <array>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "net/link.h"
#include "transport/transports.h"

namespace kvferry::transport {

/// What connections tell their node. Nothing here may call back into a connection.
class PeerEvents {
 public:
  virtual void on_peer_up(const core::Hello& hello, const core::Paths& paths) = 0;
  /// Once, for a connection that was up or dialled, unless the node dropped it.
  virtual void on_peer_down(core::NodeId peer, const core::Failure& failure) = 0;
  virtual void on_peer_message(core::NodeId peer, const core::Message& message) = 0;
  /// Also after the peer has gone down.
  virtual void on_carried(core::NodeId peer, const Carried& carried) = 0;

 protected:
  ~PeerEvents() = default;
};

/// The control link and the channels between a sender and a receiver, from greeting to closing. It
/// belongs to the node's thread.
///
/// The receiver dials and both say Hello. The receiver then opens one channel after another until
/// each lane that it needs is served, and says which serves which.
class Connection {
 public:
  struct Context {
    net::EventLoop& loop;
    const NodeResources& node;
    Transports& transports;
    PeerEvents& events;
    /// A dialler has said who it is.
    std::function<void(Connection&)> on_greeted;
  };

  /// A sender's end.
  Connection(const Context& context, net::Link link);
  /// A receiver's end.
  Connection(const Context& context, core::NodeId peer, const net::Address& address,
             const net::Key& key);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  std::optional<core::NodeId> peer() const { return peer_; }
  bool is_up() const { return state_ == State::kUp; }
  bool is_closing() const { return state_ == State::kClosing; }
  /// Nothing is left of it but to be destroyed.
  bool is_closed() const;
  /// The peer may still have this node's pools mapped.
  bool lends_pools() const { return link_ && sends() && !paths_[core::Lane::kDirect].empty(); }

  // These need it to be up.
  const core::Hello& hello() const { return hello_; }
  const core::Paths& paths() const { return paths_; }
  std::shared_ptr<const MappedPools> pools() const;
  void send(const core::Message& message) { link_->send(message); }
  /// Sends a chunk or makes room for one.
  void carry(const Chunk& chunk);
  void withdraw(core::ChunkId id);
  void consumed(const Chunk& chunk);

  /// Closes, and tells the other end why. `fail` tells the node too.
  void drop(const core::Failure& failure);
  void fail(const core::Failure& failure);

  /// Opening a channel can take tens of milliseconds, in which the node sends no heartbeat, so its
  /// connections open one a turn between them: whichever does clears `may_open`.
  Activity poll(core::Time now, bool& may_open);
  core::Time next_timer() const { return deadline_; }

 private:
  enum class State : uint8_t { kGreeting, kOpening, kUp, kClosing };

  struct Line {
    Outbox outbox;
    std::unique_ptr<Channel> channel;
    bool closing = false;
    bool fault_deferred = false;
  };

  bool sends() const { return context_.node.hello.shard.role == core::Role::kSender; }
  net::Link::Callbacks callbacks();
  void on_message(const core::Message& message);
  void on_hello(const core::Hello& hello);
  void on_signal(const core::Signal& signal);
  void on_established(const core::Paths& paths);
  void on_fault(size_t number, const std::string& reason);

  void open(size_t number);
  /// These return whether they have more to do at once.
  bool answer_opening(bool& may_open);
  bool go_on_opening(bool& may_open);
  void establish();
  bool wants_direct() const;
  bool joins_gpus() const;
  void report_paths() const;

  template <typename Call>
  void guarded(size_t number, Call call);
  bool empty_outbox(size_t number);
  void close_line(Line& line);

  const Context& context_;
  State state_ = State::kGreeting;
  core::Time deadline_;  // of the handshake
  std::optional<core::NodeId> peer_;
  core::Hello hello_;
  std::optional<net::Link> link_;
  std::array<Line, kTransportNames.size()> lines_;
  std::vector<uint8_t> untried_;       // the first is being tried
  std::deque<core::Signal> openings_;  // on a sender, first signals that wait for their turn
  std::string shortfalls_;
  core::Paths paths_;
  core::ByLane<size_t> servers_{};  // by lane, the line
};

}  // namespace kvferry::transport
