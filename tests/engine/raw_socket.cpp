#include "engine/raw_socket.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <stdexcept>

namespace kvferry::test {
namespace {

constexpr int kWaitMs = 60'000;

void require(bool succeeded, const char* what) {
  if (!succeeded) throw std::runtime_error(what);
}

sockaddr_in loopback(int port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

bool wait_readable(int descriptor) {
  pollfd watched{.fd = descriptor, .events = POLLIN};
  return poll(&watched, 1, kWaitMs) == 1;
}

}  // namespace

RawSocket::RawSocket(const std::string& address) : descriptor_(socket(AF_INET, SOCK_STREAM, 0)) {
  const sockaddr_in remote = loopback(std::stoi(address.substr(address.rfind(':') + 1)));
  require(connect(descriptor_, reinterpret_cast<const sockaddr*>(&remote), sizeof remote) == 0,
          "cannot connect");
}

RawSocket::~RawSocket() { close(descriptor_); }

void RawSocket::write(std::string_view bytes) const {
  send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

std::string RawSocket::read_some() const {
  require(wait_readable(descriptor_), "the other end neither spoke nor closed");
  std::array<char, 4096> buffer{};
  return {buffer.data(), static_cast<size_t>(std::max<ssize_t>(
                             read(descriptor_, buffer.data(), buffer.size()), 0))};
}

std::string RawSocket::read_to_end() const {
  std::string all;
  for (std::string some = read_some(); !some.empty(); some = read_some()) all += some;
  return all;
}

Relay::Relay(const std::string& target) : listener_(socket(AF_INET, SOCK_STREAM, 0)) {
  sockaddr_in local = loopback(0);
  auto* const name = reinterpret_cast<sockaddr*>(&local);
  socklen_t length = sizeof local;
  require(bind(listener_.descriptor(), name, length) == 0 &&
              listen(listener_.descriptor(), 1) == 0 &&
              getsockname(listener_.descriptor(), name, &length) == 0,
          "cannot listen");
  address_ = "127.0.0.1:" + std::to_string(ntohs(local.sin_port));
  thread_ = std::jthread([this, target] { serve(target); });
}

void Relay::serve(const std::string& target) {
  if (!wait_readable(listener_.descriptor())) return;
  const RawSocket client(accept(listener_.descriptor(), nullptr, nullptr));
  const RawSocket server(target);
  std::array<pollfd, 2> ends{{{client.descriptor(), POLLIN, 0}, {server.descriptor(), POLLIN, 0}}};
  while (poll(ends.data(), ends.size(), kWaitMs) > 0) {
    const bool from_client = ends[0].revents != 0;
    const std::string bytes = (from_client ? client : server).read_some();
    if (bytes.empty()) return;
    const std::lock_guard lock(mutex_);
    if (from_client) overheard_ += bytes;
    (from_client ? server : client).write(bytes);
  }
}

std::string Relay::overheard() const {
  const std::lock_guard lock(mutex_);
  return overheard_;
}

std::vector<std::string> listening_hosts() {
  std::vector<std::string> hosts;
  for (int descriptor = 0; descriptor < 4096; ++descriptor) {
    int listens = 0;
    socklen_t length = sizeof listens;
    if (getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length) != 0 || listens == 0)
      continue;
    sockaddr_storage local{};
    auto* const name = reinterpret_cast<sockaddr*>(&local);
    length = sizeof local;
    std::array<char, NI_MAXHOST> host{};
    if (getsockname(descriptor, name, &length) == 0 && local.ss_family != AF_UNIX &&
        getnameinfo(name, length, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) == 0) {
      hosts.emplace_back(host.data());
    }
  }
  return hosts;
}

}  // namespace kvferry::test
