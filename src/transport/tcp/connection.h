#pragma once

#include <asio/awaitable.hpp>

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "net/socket.h"
#include "net/tls.h"

namespace kvferry::transport::tcp {

/// The bytes that are left to read or write, in runs.
class Runs {
 public:
  Runs() = default;
  explicit Runs(std::vector<std::span<std::byte>> runs, std::function<void()> check = {})
      : runs_(std::move(runs)), check_(std::move(check)) {}

  /// Throws if they may no longer be touched.
  void check() const {
    if (check_) check_();
  }

  std::span<const std::span<std::byte>> left() const { return std::span(runs_).subspan(next_); }
  void advance(size_t bytes);
  /// From now on, as many bytes as are left are those of `filler`, over and over.
  void divert(std::span<std::byte> filler);
  static Runs of_filler(std::span<std::byte> filler, size_t bytes);

 private:
  std::vector<std::span<std::byte>> runs_;
  std::function<void()> check_;
  size_t next_ = 0;
};

/// A socket whose two ends have proved that they hold a key. It belongs to its executor's thread,
/// and every failure throws std::runtime_error.
class Connection {
 public:
  explicit Connection(net::Socket socket) : socket_(std::move(socket)) {}

  net::Socket& socket() { return socket_; }

  /// Without `encrypt`, what follows the TLS handshake is in the clear. `key` outlives this.
  asio::awaitable<void> authenticate(const net::TlsKey& key, net::TlsKey::Side side, bool encrypt);

  // These touch memory only between waits, so other work on the thread may divert the runs.
  asio::awaitable<void> write(Runs& runs, bool more);
  asio::awaitable<void> read(Runs& runs);

 private:
  /// Returns what to wait for, unless it has made progress.
  std::optional<net::Socket::wait_type> try_once(Runs& runs, bool writes, bool more = false);
  net::Socket::wait_type wanted_after(int result) const;

  net::Socket socket_;
  net::TlsKey::Session tls_{nullptr, nullptr};
};

}  // namespace kvferry::transport::tcp
