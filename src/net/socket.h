#pragma once

#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/steady_timer.hpp>

#include <functional>
#include <memory>

#include "net/address.h"

// TCP sockets that no child process inherits, whether it execs or only forks.

namespace kvferry::net {

class Socket : public asio::ip::tcp::socket {
 public:
  explicit Socket(const executor_type& executor) : asio::ip::tcp::socket(executor) {}
  Socket(Socket&&) = default;
  ~Socket() { shut(); }

  /// `open` makes a descriptor with SOCK_CLOEXEC, or sets errno.
  std::error_code adopt(asio::ip::tcp protocol, const std::function<int()>& open);
  std::error_code create(asio::ip::tcp protocol);
  void shut();
  /// The same connection, for another thread's loop. This one is left closed.
  Socket moved_to(const executor_type& executor);
  /// When this is shut, its descriptor goes to `spare`, unless that has one again. Once closed, it
  /// would go to whichever thread came first.
  void borrow_from(std::weak_ptr<Socket> spare) { lender_ = std::move(spare); }

 private:
  std::weak_ptr<Socket> lender_;
};

/// With an IPv4 address that has come over an IPv6 socket as IPv4.
Address address_of(const asio::ip::tcp::endpoint& endpoint);

/// Accepts connections until it is destroyed. A wildcard of either family stands for both, since a
/// name may resolve to either. When the process has no descriptor left, it still lets one in at a
/// time, so that each can be told why it is not served.
class Acceptor {
 public:
  /// `resolved` has a numeric host. Throws std::system_error.
  Acceptor(asio::io_context& context, const Address& resolved,
           std::function<void(Socket)> on_socket);

  uint16_t port() const { return socket_.local_endpoint().port(); }

 private:
  void await();
  void accept();

  Socket socket_;
  /// Holds the descriptor for that.
  std::shared_ptr<Socket> spare_;
  asio::steady_timer pause_;
  std::error_code last_error_;
  std::function<void(Socket)> on_socket_;
  /// For handlers that were queued before it went.
  std::shared_ptr<char> alive_ = std::make_shared<char>();
};

}  // namespace kvferry::net
