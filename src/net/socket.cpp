#include "net/socket.h"

#include <asio/ip/v6_only.hpp>
#include <fcntl.h>
#include <fmt/core.h>

#include <array>
#include <cstring>
#include <fstream>
#include <mutex>
#include <sstream>

#include "base/fork.h"
#include "base/log.h"

namespace kvferry::net {
namespace {

using asio::ip::tcp;

/// As /proc/net/tcp spells it, or tcp6. An IPv6 address has no spelling in the former.
std::string spell(const Address& end, bool v6) {
  const asio::ip::address host = asio::ip::make_address(end.host);
  const asio::ip::address_v6 wide =
      host.is_v6() ? host.to_v6() : make_address_v6(asio::ip::v4_mapped, host.to_v4());
  std::array<uint32_t, 4> words{};
  std::memcpy(words.data(), wide.to_bytes().data(), sizeof words);
  std::string text;
  for (size_t word = v6 || !wide.is_v4_mapped() ? 0 : 3; word < words.size(); ++word) {
    text += fmt::format("{:08X}", words[word]);
  }
  return fmt::format("{}:{:04X}", text, end.port);
}

/// One of the kernel's tables of sockets, read after the call began. That takes milliseconds
/// however few there are, so callers that wait together share one reading.
std::shared_ptr<const std::string> read_sockets(bool v6) {
  struct Reading {
    std::mutex mutex;
    std::chrono::steady_clock::time_point began;
    std::shared_ptr<const std::string> text;
  };
  static std::array<Reading, 2>* readings = nullptr;
  {
    const std::lock_guard lock(fork_mutex());
    if (readings == nullptr) {
      readings = new std::array<Reading, 2>;
      on_fork([] { std::construct_at(readings); });
    }
  }
  const auto called = std::chrono::steady_clock::now();
  Reading& reading = (*readings)[v6 ? 1 : 0];
  const std::lock_guard lock(reading.mutex);
  if (!reading.text || reading.began <= called) {
    reading.began = std::chrono::steady_clock::now();
    std::ostringstream text;
    text << std::ifstream(v6 ? "/proc/net/tcp6" : "/proc/net/tcp").rdbuf();
    reading.text = std::make_shared<const std::string>(std::move(text).str());
  }
  return reading.text;
}

}  // namespace

std::error_code Socket::adopt(tcp protocol, const std::function<int()>& open) {
  shut();
  std::error_code error;
  const int descriptor = open_unshared([&] {
    const int opened = open();
    if (opened < 0) error = {errno, std::system_category()};
    return opened;
  });
  if (error) return error;
  assign(protocol, descriptor, error);
  if (error) close_unshared(descriptor, [&] { ::close(descriptor); });
  return error;
}

std::error_code Socket::create(tcp protocol) {
  return adopt(protocol, [&] {
    return ::socket(protocol.family(), SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  });
}

void Socket::shut() {
  std::error_code ignored;  // the descriptor is gone either way
  if (is_open()) close_unshared(native_handle(), [&] { close(ignored); });
}

Socket Socket::moved_to(const executor_type& executor) {
  Socket moved(executor);
  const tcp protocol = local_endpoint().protocol();
  moved.assign(protocol, release());
  return moved;
}

Address address_of(const tcp::endpoint& endpoint) {
  asio::ip::address host = endpoint.address();
  if (host.is_v6() && host.to_v6().is_v4_mapped()) {
    host = make_address_v4(asio::ip::v4_mapped, host.to_v6());
  }
  return {host.to_string(), endpoint.port()};
}

Acceptor::Acceptor(asio::io_context& context, const Address& resolved,
                   std::function<void(Socket)> on_socket)
    : socket_(context.get_executor()),
      spare_(context.get_executor()),
      pause_(context),
      on_socket_(std::move(on_socket)) {
  tcp::endpoint endpoint(asio::ip::make_address(resolved.host), resolved.port);
  if (resolved.is_wildcard() && !socket_.create(tcp::v6())) {
    endpoint = {tcp::v6(), resolved.port};
    socket_.set_option(asio::ip::v6_only(false));
  } else if (const std::error_code error = socket_.create(endpoint.protocol())) {
    throw std::system_error(error);
  }
  socket_.set_option(tcp::socket::reuse_address(true));
  socket_.bind(endpoint);
  if (::listen(socket_.native_handle(), SOMAXCONN) != 0) {
    throw std::system_error(errno, std::system_category());
  }
  // Each doubling of a threaded process's table of descriptors stalls it for tens of milliseconds.
  const int high = fcntl(socket_.native_handle(), F_DUPFD_CLOEXEC, 1000);
  if (high >= 0) ::close(high);
  await();
}

void Acceptor::await() {
  if (!spare_.is_open()) static_cast<void>(spare_.create(socket_.local_endpoint().protocol()));
  socket_.async_wait(Socket::wait_read, [this, alive = std::weak_ptr(alive_)](std::error_code) {
    if (!alive.expired()) accept();
  });
}

void Acceptor::accept() {
  Socket accepted(socket_.get_executor());
  const auto take = [&] {
    return accepted.adopt(socket_.local_endpoint().protocol(), [&] {
      return accept4(socket_.native_handle(), nullptr, nullptr, SOCK_CLOEXEC);
    });
  };
  std::error_code error = take();
  if ((error.value() == EMFILE || error.value() == ENFILE) && spare_.is_open()) {
    spare_.shut();
    error = take();
  }
  if (!error) on_socket_(std::move(accepted));
  if (error.value() == EAGAIN || error.value() == ECONNABORTED) return await();
  if (error && error != last_error_) log::warn("cannot accept a connection: {}", error.message());
  last_error_ = error;
  // Without descriptors, trying again at once would spin. And a crowd's handshakes are spread out,
  // so that the loop's other work never waits behind them all.
  pause_.expires_after(std::chrono::microseconds(error ? 20'000 : 700));
  pause_.async_wait([this, alive = std::weak_ptr(alive_)](std::error_code) {
    if (!alive.expired()) await();
  });
}

std::optional<uid_t> find_peers_user(const Address& own, const Address& theirs) {
  // Twice, because the kernel may skip a line when another socket closes during the read.
  for (const bool v6 : {false, true, false, true}) {
    const std::string ends = fmt::format(" {} {} ", spell(theirs, v6), spell(own, v6));
    const std::shared_ptr<const std::string> table = read_sockets(v6);
    for (size_t at = table->find(ends); at != std::string::npos; at = table->find(ends, at + 1)) {
      std::istringstream fields(table->substr(at + ends.size(), table->find('\n', at) - at));
      std::string other;
      uid_t user = 0;
      uint64_t inode = 0;
      fields >> other >> other >> other >> other >> user >> other >> inode;
      if (inode != 0) return user;  // a socket that nobody holds reads as root's
    }
  }
  return std::nullopt;
}

}  // namespace kvferry::net
