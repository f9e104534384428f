#include "net/socket.h"

#include <asio/ip/v6_only.hpp>
#include <fcntl.h>

#include <utility>

#include "base/fork.h"
#include "base/log.h"

namespace kvferry::net {

using asio::ip::tcp;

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
  if (!is_open()) return;
  if (const auto spare = std::exchange(lender_, {}).lock(); spare && !spare->is_open()) {
    shutdown(shutdown_both, ignored);
    const int descriptor = release(ignored);
    spare->assign(tcp::v4(), descriptor, ignored);
    if (!spare->is_open()) close_unshared(descriptor, [&] { ::close(descriptor); });
    return;
  }
  close_unshared(native_handle(), [&] { close(ignored); });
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
      spare_(std::make_shared<Socket>(context.get_executor())),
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
  // NOLINTNEXTLINE(bugprone-unused-return-value): without a descriptor, it is tried again next time
  if (!spare_->is_open()) spare_->create(socket_.local_endpoint().protocol());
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
  if ((error.value() == EMFILE || error.value() == ENFILE) && spare_->is_open()) {
    spare_->shut();
    error = take();
    accepted.borrow_from(spare_);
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

}  // namespace kvferry::net
