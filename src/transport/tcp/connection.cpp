#include "transport/tcp/connection.h"

#include <asio/use_awaitable.hpp>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <climits>

namespace kvferry::transport::tcp {
namespace {

using net::Socket;

/// TLS records hold 16 KiB, and a system call for each would cost more than its encryption.
constexpr int kTlsBufferBytes = 256 << 10;
/// Less than any NAT's or firewall's memory of an idle connection.
constexpr int kKeepAliveS = 20;
/// The kernel would retransmit into a dead route for a quarter of an hour.
constexpr int kUnacknowledgedMs = 15'000;

[[noreturn]] void throw_closed() { throw std::runtime_error("the peer has closed a stream"); }

}  // namespace

void Runs::advance(size_t bytes) {
  for (; next_ < runs_.size() && bytes >= runs_[next_].size(); ++next_)
    bytes -= runs_[next_].size();
  if (bytes > 0) runs_[next_] = runs_[next_].subspan(bytes);
}

void Runs::divert(std::span<std::byte> filler) {
  size_t bytes = 0;
  for (const std::span<std::byte> run : left()) bytes += run.size();
  *this = of_filler(filler, bytes);
}

Runs Runs::of_filler(std::span<std::byte> filler, size_t bytes) {
  std::vector runs(bytes / filler.size(), filler);
  if (bytes % filler.size() > 0) runs.push_back(filler.first(bytes % filler.size()));
  return Runs(std::move(runs));
}

asio::awaitable<void> Connection::authenticate(const net::TlsKey& key, net::TlsKey::Side side,
                                               bool encrypt) {
  socket_.non_blocking(true);
  socket_.set_option(asio::ip::tcp::no_delay(true));
  socket_.set_option(Socket::keep_alive(true));
  const int descriptor = socket_.native_handle();
  static_cast<void>(
      setsockopt(descriptor, IPPROTO_TCP, TCP_KEEPIDLE, &kKeepAliveS, sizeof kKeepAliveS));
  static_cast<void>(setsockopt(descriptor, IPPROTO_TCP, TCP_USER_TIMEOUT, &kUnacknowledgedMs,
                               sizeof kUnacknowledgedMs));

  tls_ = key.start_session(side);
  SSL* const ssl = tls_.get();
  if (SSL_set_fd(ssl, descriptor) != 1) net::throw_last_error();
  for (int result = SSL_do_handshake(ssl); result != 1; result = SSL_do_handshake(ssl)) {
    co_await socket_.async_wait(wanted_after(result), asio::use_awaitable);
  }
  // Nothing has been read past the handshake's last record.
  if (!encrypt) co_return tls_.reset();

  BIO* const buffer = BIO_new(BIO_f_buffer());
  if (buffer == nullptr) net::throw_last_error();
  SSL_set_bio(ssl, BIO_push(buffer, BIO_new_socket(descriptor, BIO_NOCLOSE)), buffer);
  if (BIO_next(buffer) == nullptr || BIO_set_buffer_size(buffer, kTlsBufferBytes) != 1)
    net::throw_last_error();
  SSL_clear_mode(ssl, SSL_MODE_RELEASE_BUFFERS);
}

Socket::wait_type Connection::wanted_after(int result) const {
  switch (SSL_get_error(tls_.get(), result)) {
    case SSL_ERROR_WANT_READ: return Socket::wait_read;
    case SSL_ERROR_WANT_WRITE: return Socket::wait_write;
    case SSL_ERROR_SSL: net::throw_last_error();
    default: ERR_clear_error(); throw_closed();
  }
}

std::optional<Socket::wait_type> Connection::try_once(Runs& runs, bool writes, bool more) {
  runs.check();
  const std::span<const std::span<std::byte>> left = runs.left();
  if (tls_) {
    size_t bytes = 0;
    const int result = writes ? SSL_write_ex(tls_.get(), left[0].data(), left[0].size(), &bytes)
                              : SSL_read_ex(tls_.get(), left[0].data(), left[0].size(), &bytes);
    if (result != 1) return wanted_after(result);
    runs.advance(bytes);
    return std::nullopt;
  }

  std::array<iovec, IOV_MAX> vectors;  // NOLINT(*-member-init): only what is filled is used
  msghdr message{.msg_iov = vectors.data(), .msg_iovlen = std::min(left.size(), vectors.size())};
  for (size_t index = 0; index < message.msg_iovlen; ++index) {
    vectors[index] = {left[index].data(), left[index].size()};
  }
  const ssize_t bytes =
      writes ? sendmsg(socket_.native_handle(), &message, MSG_NOSIGNAL | (more ? MSG_MORE : 0))
             : recvmsg(socket_.native_handle(), &message, 0);
  if (bytes == 0) throw_closed();
  if (bytes < 0 && errno != EAGAIN && errno != EINTR)
    throw std::system_error(errno, std::system_category());
  if (bytes < 0) return writes ? Socket::wait_write : Socket::wait_read;
  runs.advance(bytes);
  return std::nullopt;
}

asio::awaitable<void> Connection::write(Runs& runs, bool more) {
  while (!runs.left().empty()) {
    if (const auto wanted = try_once(runs, true, more))
      co_await socket_.async_wait(*wanted, asio::use_awaitable);
  }
  while (tls_ && !more && BIO_flush(SSL_get_wbio(tls_.get())) != 1) {
    if (BIO_should_retry(SSL_get_wbio(tls_.get())) == 0) throw_closed();
    co_await socket_.async_wait(Socket::wait_write, asio::use_awaitable);
  }
}

asio::awaitable<void> Connection::read(Runs& runs) {
  while (!runs.left().empty()) {
    if (const auto wanted = try_once(runs, false))
      co_await socket_.async_wait(*wanted, asio::use_awaitable);
  }
}

}  // namespace kvferry::transport::tcp
