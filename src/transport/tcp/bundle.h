#pragma once

#include <array>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "net/socket.h"
#include "net/tls.h"
#include "transport/channel.h"

namespace kvferry::transport::tcp {

/// Tells the listening end which channel a new connection is for. It proves nothing: the key does.
using Name = std::array<uint8_t, 16>;

/// The streams of one channel, and the chunks that they share out. Each stream is a connection that
/// carries one whole chunk after another, on the thread of its socket's executor. Safe to use from
/// any thread.
class Bundle : public std::enable_shared_from_this<Bundle> {
 public:
  static constexpr size_t kMaxStreams = 16;
  /// For a new connection to say its name, and again to prove the key.
  static constexpr std::chrono::seconds kOpeningTime{10};

  struct Setup {
    bool sends = false;
    bool encrypts = false;
    Name name{};
    std::vector<uint8_t> key = {};
    /// From any thread, when there is something to collect.
    std::function<void()> notify;
  };

  explicit Bundle(Setup setup) : setup_(std::move(setup)) {}

  void dial(const net::Address& address, const asio::any_io_executor& executor);
  /// Its name has been read.
  void adopt(net::Socket socket);

  // As for a Channel.
  void carry(const Chunk& chunk);
  void withdraw(core::ChunkId id);
  void close();
  /// Moves what has happened into the outbox, and says whether it is closed.
  bool collect(Outbox& outbox);

 private:
  class Stream;

  void start(net::Socket socket, std::optional<net::Address> address);
  const net::TlsKey& key();
  /// The oldest chunk, or the one of that number. If there is none to send, the stream is woken
  /// when there is.
  std::optional<Chunk> take(std::optional<core::ChunkId> id, const std::shared_ptr<Stream>& stream);
  void report(const std::function<void()>& change);

  const Setup setup_;
  std::once_flag key_made_;
  std::optional<net::TlsKey> key_;

  std::mutex mutex_;  // for all below
  std::vector<std::shared_ptr<Stream>> streams_;
  std::vector<std::shared_ptr<Stream>> idle_;
  /// To be sent, or with room for what is to come.
  std::deque<Chunk> waiting_;
  std::vector<core::Carried> carried_;
  std::optional<std::string> fault_;
  bool closing_ = false;
  bool notified_ = false;
};

}  // namespace kvferry::transport::tcp
