#include "net/link.h"

#include <asio/connect.hpp>
#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/ip/udp.hpp>
#include <asio/steady_timer.hpp>
#include <asio/write.hpp>
#include <fcntl.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "base/log.h"
#include "base/require.h"
#include "net/framing.h"

namespace kvferry::net {
namespace {

using asio::ip::tcp;

/// More than this waiting for a peer that keeps its lease but does not read ends the link.
constexpr size_t kMaxUnsentBytes = size_t{256} << 20;
/// A link's buffer grows between these as reads fill it, so that a list of slots takes one read.
constexpr size_t kLeastReadBytes = size_t{4} << 10;
constexpr size_t kMostReadBytes = size_t{64} << 10;
/// How long a closed link waits for the other end to have read its last messages.
constexpr std::chrono::seconds kCloseTime{1};

/// A child process that inherited the socket would keep this one's death from its peers.
void close_on_exec(int descriptor) {
  if (fcntl(descriptor, F_SETFD, FD_CLOEXEC) != 0) log::debug("cannot set FD_CLOEXEC on a socket");
}

}  // namespace

/// Kept alive by its Link and by the operations that it has under way.
class Link::Stream : public std::enable_shared_from_this<Stream> {
 public:
  Stream(EventLoop& loop, tcp::socket socket, const Key& key, Tls::Side side)
      : loop_(loop),
        socket_(std::move(socket)),
        close_timer_(loop.context()),
        framing_(key, side) {}

  void set_callbacks(Callbacks callbacks) { callbacks_ = std::move(callbacks); }

  void connect(const Address& address) {
    std::error_code not_numeric;
    const asio::ip::address host = asio::ip::make_address(address.host, not_numeric);
    if (!not_numeric) return connect_to_any(std::vector{tcp::endpoint(host, address.port)});

    auto resolver = std::make_shared<tcp::resolver>(loop_.context());
    resolver->async_resolve(address.host, std::to_string(address.port),
                            [self = shared_from_this(), resolver](
                                std::error_code error, const tcp::resolver::results_type& found) {
                              if (error) return self->lose(error);
                              if (!self->closed_)
                                self->connect_to_any({found.begin(), found.end()});
                            });
  }

  void on_connected() {
    connected_ = true;
    close_on_exec(socket_.native_handle());
    std::error_code error;
    socket_.set_option(tcp::no_delay(true), error);  // fails only where the first read will too
    write();
    read();
  }

  void send(const core::Message& message) {
    if (closed_) return;
    framing_.put(message);
    if (std::exchange(flush_due_, true)) return;
    loop_.before_flush([self = shared_from_this()] {
      self->flush_due_ = false;
      self->write();
    });
  }

  /// Reads on until the other end closes too: closing a socket with unread data resets it, and a
  /// reset can overtake the last messages.
  void close() {
    if (std::exchange(closed_, true)) return;
    if (!connected_) return drop();
    lingering_ = loop_.lingering();
    close_timer_.expires_after(kCloseTime);
    close_timer_.async_wait([self = shared_from_this()](std::error_code) { self->drop(); });
    write();
  }

 private:
  void connect_to_any(const std::vector<tcp::endpoint>& endpoints) {
    asio::async_connect(socket_, endpoints,
                        [self = shared_from_this()](std::error_code error, const tcp::endpoint&) {
                          if (error) return self->lose(error);
                          if (!self->closed_) self->on_connected();
                        });
  }

  void write() {
    if (!connected_ || !writing_.empty()) return;
    framing_.drain(writing_);
    if (writing_.empty()) {
      std::error_code ignored;  // the read reports a broken socket
      if (closed_) socket_.shutdown(tcp::socket::shutdown_send, ignored);
      return;
    }
    asio::async_write(socket_, asio::buffer(writing_),
                      [self = shared_from_this()](std::error_code error, size_t) {
                        self->writing_.clear();
                        // After an error the read goes on to the other end's last words.
                        if (!error) self->write();
                      });
  }

  void read() {
    socket_.async_read_some(asio::buffer(reading_),
                            [self = shared_from_this()](std::error_code error, size_t bytes) {
                              if (error) return self->lose(error);
                              if (!self->closed_) self->deliver(bytes);
                              if (bytes == self->reading_.size())
                                self->reading_.resize(std::min(2 * bytes, kMostReadBytes));
                              self->read();
                            });
  }

  void deliver(size_t bytes) {
    try {
      if (framing_.unsent_bytes() > kMaxUnsentBytes) {
        throw TransferError(ErrorCode::kProtocol, "it does not read what it is sent");
      }
      framing_.feed(std::span(reading_).first(bytes));
      while (!closed_) {
        const std::optional<core::Message> message = framing_.next(callbacks_.max_message_bytes);
        if (!message) break;
        callbacks_.on_message(*message);
      }
      if (!flush_due_) write();  // the next step of a TLS handshake
    } catch (const TransferError& error) {
      close();
      callbacks_.on_down({error.code(), error.what()});
    }
  }

  void lose(std::error_code error) {
    drop();
    if (std::exchange(closed_, true)) return;
    callbacks_.on_down({ErrorCode::kPeerLost,
                        error == asio::error::eof ? "it closed the connection" : error.message()});
  }

  void drop() {
    std::error_code ignored;  // the descriptor is gone either way
    socket_.close(ignored);
    close_timer_.cancel();
    connected_ = false;
    lingering_.reset();
  }

  EventLoop& loop_;
  tcp::socket socket_;
  asio::steady_timer close_timer_;
  Framing framing_;
  Callbacks callbacks_;
  std::shared_ptr<void> lingering_;
  std::vector<uint8_t> reading_ = std::vector<uint8_t>(kLeastReadBytes);
  std::vector<uint8_t> writing_;
  bool connected_ = false;
  bool flush_due_ = false;
  bool closed_ = false;
};

Link Link::dial(EventLoop& loop, const Address& address, const Key& key, Callbacks callbacks) {
  auto stream =
      std::make_shared<Stream>(loop, tcp::socket(loop.context()), key, Tls::Side::kClient);
  stream->set_callbacks(std::move(callbacks));
  stream->connect(address);
  return Link(std::move(stream));
}

Link::~Link() {
  if (stream_) stream_->close();
}

void Link::start(Callbacks callbacks) {
  stream_->set_callbacks(std::move(callbacks));
  stream_->on_connected();
}

void Link::send(const core::Message& message) { stream_->send(message); }

class Listener::Acceptor : public std::enable_shared_from_this<Acceptor> {
 public:
  Acceptor(EventLoop& loop, const tcp::endpoint& endpoint, Key key,
           std::function<void(Link)> on_link)
      : loop_(loop),
        acceptor_(loop.context(), endpoint),
        pause_(loop.context()),
        key_(std::move(key)),
        on_link_(std::move(on_link)) {
    close_on_exec(acceptor_.native_handle());
  }

  uint16_t port() const { return acceptor_.local_endpoint().port(); }

  void accept() {
    acceptor_.async_accept([self = shared_from_this()](std::error_code error, tcp::socket socket) {
      if (!self->acceptor_.is_open()) return;
      if (error) return self->pause(error);
      self->on_link_(Link(std::make_shared<Link::Stream>(self->loop_, std::move(socket), self->key_,
                                                         Tls::Side::kServer)));
      self->accept();
    });
  }

  void close() {
    std::error_code ignored;  // the descriptor is gone either way
    acceptor_.close(ignored);
  }

 private:
  /// Out of descriptors, most likely: trying again at once would spin.
  void pause(std::error_code error) {
    log::warn("cannot accept a connection: {}", error.message());
    pause_.expires_after(std::chrono::milliseconds(200));
    pause_.async_wait([self = shared_from_this()](std::error_code) { self->accept(); });
  }

  EventLoop& loop_;
  tcp::acceptor acceptor_;
  asio::steady_timer pause_;
  Key key_;
  std::function<void(Link)> on_link_;
};

Listener::Listener(EventLoop& loop, const Address& resolved, Key key,
                   std::function<void(Link)> on_link) {
  try {
    const tcp::endpoint endpoint(asio::ip::make_address(resolved.host), resolved.port);
    acceptor_ = std::make_shared<Acceptor>(loop, endpoint, std::move(key), std::move(on_link));
    address_ = {resolved.host, acceptor_->port()};
  } catch (const std::system_error& error) {
    throw std::runtime_error(
        fmt::format("cannot listen on {}: {}", resolved.to_string(), error.code().message()));
  }
  acceptor_->accept();
}

Listener::~Listener() { acceptor_->close(); }

std::string local_host_towards(const Address& remote) {
  asio::io_context context;
  asio::ip::udp::socket probe(context);
  std::error_code error;
  probe.connect({asio::ip::make_address(remote.resolved().host), remote.port}, error);
  KVFERRY_REQUIRE(!error, "there is no route to {}: {}", remote.to_string(), error.message());
  return probe.local_endpoint().address().to_string();
}

}  // namespace kvferry::net
