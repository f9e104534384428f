// A rank that uses bare TCP sockets, as a yardstick. Each has a thread and a slice of the pool.

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cstring>
#include <deque>
#include <future>
#include <system_error>

#include "bench/channel.h"
#include "bench/players/player.h"

namespace kvferry::bench {
namespace {

template <typename Result>
Result socket_result(Result result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

int new_socket() { return socket_result(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"); }

class SocketsPlayer final : public Player {
 public:
  explicit SocketsPlayer(const Assignment& assignment) : Player(assignment) {
    if (!sends()) return;
    const int listener = listener_.emplace(new_socket()).socket();
    socklen_t length = sizeof address_;
    socket_result(bind(listener, address(), length), "bind");
    socket_result(listen(listener, kSocketCounts.back()), "listen");
    socket_result(getsockname(listener, address(), &length), "getsockname");
  }

  Greeting greeting() const override {
    Greeting bytes(sizeof address_);
    std::memcpy(bytes.data(), &address_, sizeof address_);
    return bytes;
  }

  /// One after another, so that both sides have the sockets in the same order.
  void meet(const Greeting& peer) override {
    if (!sends()) std::memcpy(&address_, peer.data(), sizeof address_);
    for (int i = 0; i < kSocketCounts.back(); ++i) {
      if (listener_) {
        const int accepted = accept4(listener_->socket(), nullptr, nullptr, SOCK_CLOEXEC);
        streams_.emplace_back(socket_result(accepted, "accept"));
      } else {
        const int stream = streams_.emplace_back(new_socket()).socket();
        socket_result(connect(stream, address(), sizeof address_), "connect");
      }
      const int on = 1;
      socket_result(setsockopt(streams_.back().socket(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on),
                    "setsockopt");
    }
  }

  Reply run(double start_s) override {
    const std::span<std::byte> bytes = pool().bytes();
    const size_t count = batch().in_flight;
    if (sends()) sleep_until_s(start_s);
    Timing timing{.called_s = now_s()};
    std::vector<std::future<void>> threads(count);
    for (size_t i = 0; i < count; ++i) {
      const size_t begin = bytes.size() * i / count;
      threads[i] =
          std::async(std::launch::async, &SocketsPlayer::carry, this, streams_.at(i).socket(),
                     bytes.subspan(begin, bytes.size() * (i + 1) / count - begin));
    }
    for (auto& thread : threads) thread.get();
    timing.returned_s = timing.done_s = now_s();
    return {.timings = {timing}};
  }

 private:
  sockaddr* address() { return reinterpret_cast<sockaddr*>(&address_); }

  void carry(int stream, std::span<std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t moved =
          sends() ? socket_result(send(stream, bytes.data(), bytes.size(), MSG_NOSIGNAL), "send")
                  : socket_result(recv(stream, bytes.data(), bytes.size(), MSG_WAITALL), "recv");
      if (moved == 0) throw std::runtime_error("the sender closed a socket early");
      bytes = bytes.subspan(moved);
    }
  }

  sockaddr_in address_{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  std::optional<Channel> listener_;
  std::deque<Channel> streams_;
};

}  // namespace

std::unique_ptr<Player> make_sockets_player(const Assignment& assignment) {
  return std::make_unique<SocketsPlayer>(assignment);
}

}  // namespace kvferry::bench
