#pragma once

#include <functional>
#include <memory>

#include "base/limits.h"
#include "core/protocol/messages.h"
#include "net/address.h"
#include "net/event_loop.h"
#include "net/token.h"

namespace kvferry::net {

/// A control link: messages in order over TCP, inside TLS where there is a key. It belongs to its
/// loop's thread. Destroying it, even from one of its own callbacks, closes it: what was sent still
/// goes out, and no callback follows.
class Link {
 public:
  struct Callbacks {
    std::function<void(const core::Message&)> on_message;
    /// At most once. The code is kRefused where the ends do not share a token, kProtocol where the
    /// other end sent nonsense, and otherwise kPeerLost.
    std::function<void(const core::Failure&)> on_down;
    size_t max_message_bytes = kMaxMessageBytes;
  };

  /// Messages may be sent at once; they wait for the connection.
  static Link dial(EventLoop& loop, const Address& address, const Key& key, Callbacks callbacks);

  Link(Link&&) noexcept = default;
  Link& operator=(Link&&) = delete;
  ~Link();

  /// Starts reading a link that a Listener has accepted.
  void start(Callbacks callbacks);
  void send(const core::Message& message);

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
  Listener(EventLoop& loop, const Address& resolved, Key key, std::function<void(Link)> on_link);
  ~Listener();
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  /// With the port that was taken.
  const Address& address() const { return address_; }

 private:
  class Acceptor;

  std::shared_ptr<Acceptor> acceptor_;
  Address address_;
};

/// This machine's address on the route to `remote`. Sends nothing. Throws std::invalid_argument.
std::string local_host_towards(const Address& remote);

}  // namespace kvferry::net
