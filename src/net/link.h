#pragma once

#include <functional>
#include <memory>

#include "base/limits.h"
#include "core/protocol/messages.h"
#include "net/address.h"
#include "net/event_loop.h"
#include "net/token.h"

namespace kvferry::net {

class Acceptor;
class Socket;

/// What a transport's own connection to a node's port begins with. No control link does: the length
/// of a frame is a multiple of 4, and TLS has 0x16.
inline constexpr uint8_t kTransportMark = 0x6b;

/// What a link tells of the way to its peer.
struct Way {
  // Numeric.
  Address local;
  Address remote;
  bool dialled = false;
  core::Duration round_trip{};
};

/// A control link: messages in order over TCP, to a peer that the key lets in. It belongs to its
/// loop's thread. Destroying it, even from one of its own callbacks, closes it: what was sent still
/// goes out, and no callback follows.
class Link {
 public:
  struct Callbacks {
    std::function<void(const core::Message&)> on_message;
    /// At most once. The code is kRefused where the key keeps the other end out, kProtocol where
    /// that sent nonsense, kTransport where memory ran out, and otherwise kPeerLost.
    std::function<void(const core::Failure&)> on_down;
    size_t max_message_bytes = kMaxMessageBytes;
    /// For a link that was dialled, once TLS has let it in.
    std::function<void()> on_connected = {};
    /// For one that was accepted and begins with `kTransportMark`. No other callback follows.
    std::function<void(Socket&)> on_transports_socket = {};
  };

  /// What `on_down` says when the other end has closed without a word.
  static constexpr const char* kHungUp = "it closed the connection";

  /// Messages may be sent at once; they wait for the connection. A name is resolved each time.
  static Link dial(EventLoop& loop, const Address& address, const Key& key, Callbacks callbacks);

  Link(Link&&) noexcept = default;
  Link& operator=(Link&&) = delete;
  ~Link();

  /// Starts reading a link that a Listener has accepted.
  void start(Callbacks callbacks);
  void send(const core::Message& message);

  /// Once it has connected.
  const Way& way() const;

 private:
  friend class Listener;
  class Stream;

  explicit Link(std::shared_ptr<Stream> stream) : stream_(std::move(stream)) {}

  std::shared_ptr<Stream> stream_;
};

/// Accepts control links. It belongs to its loop's thread.
class Listener {
 public:
  /// `resolved` has a numeric host. Throws std::runtime_error if it cannot listen.
  Listener(EventLoop& loop, const Address& resolved, const Key& key,
           const std::function<void(Link)>& on_link);
  ~Listener();
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  /// With the port that was taken.
  const Address& address() const { return address_; }

 private:
  std::unique_ptr<Acceptor> acceptor_;
  Address address_;
};

}  // namespace kvferry::net
