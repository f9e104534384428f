#include "net/link.h"

#include <asio/post.hpp>
#include <asio/write.hpp>
#include <netinet/tcp.h>

#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include "net/descriptors.h"
#include "net/framing.h"
#include "net/handshake.h"
#include "net/peers_user.h"
#include "net/socket.h"

namespace kvferry::net {
namespace {

using asio::ip::tcp;

/// A link's buffer grows between these as reads fill it, so that a list of slots takes one read.
constexpr size_t kLeastReadBytes = size_t{4} << 10;
constexpr size_t kMostReadBytes = size_t{64} << 10;
/// How long a closed link waits for the other end to have read its last messages.
constexpr std::chrono::seconds kCloseTime{1};

}  // namespace

/// Kept alive by its Link and by the operations that it has under way.
class Link::Stream : public std::enable_shared_from_this<Stream> {
 public:
  Stream(EventLoop& loop, Socket socket, const Key& key, Tls::Side side)
      : loop_(loop),
        socket_(std::move(socket)),
        close_timer_(loop.context()),
        framing_(key, side),
        handshake_(key.tls ? std::make_shared<Handshake>(key.tls, side) : nullptr),
        way_{.dialled = side == Tls::Side::kClient},
        checks_user_(!key.tls && !key.any_user) {}

  void set_callbacks(Callbacks callbacks) { callbacks_ = std::move(callbacks); }

  void connect(const Address& address) {
    std::error_code not_numeric;
    asio::ip::make_address(address.host, not_numeric);
    if (!not_numeric) return connect_to_any({address});
    // A name server that does not answer must hold up neither the loop nor its closing.
    loop_.offload([address, weak = weak_from_this()]() -> std::function<void()> {
      std::vector<Address> found;
      std::string trouble;
      try {
        found = address.all_resolved();
        // Each attempt starts at another, or one that swallows packets would hide the rest.
        static std::atomic<size_t> attempts;
        std::rotate(found.begin(), found.begin() + attempts++ % found.size(), found.end());
      } catch (const std::invalid_argument& error) {
        trouble = error.what();
      }
      return [weak, found, trouble] {
        const auto self = weak.lock();
        if (self) found.empty() ? self->lose(trouble) : self->connect_to_any(found);
      };
    });
  }

  void on_connected() {
    connected_ = true;
    std::error_code error;  // these fail only where the first read will too
    socket_.set_option(tcp::no_delay(true), error);
    way_.local = address_of(socket_.local_endpoint(error));
    way_.remote = address_of(socket_.remote_endpoint(error));
    // So far it has measured the handshake alone, which no program's delays are in.
    tcp_info facts{};
    socklen_t length = sizeof facts;
    if (getsockopt(socket_.native_handle(), IPPROTO_TCP, TCP_INFO, &facts, &length) == 0) {
      way_.round_trip = std::chrono::microseconds(facts.tcpi_rtt);
    }
    // Whoever names another machine without a token has chosen to trust it.
    if (way_.dialled && !way_.remote.is_loopback()) checks_user_ = false;
    if (handshake_ && way_.dialled) return shake_hands({});
    if (callbacks_.on_connected) callbacks_.on_connected();
    write();
    look();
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

  void drop() {
    socket_.shut();
    close_timer_.cancel();
    connected_ = false;
    lingering_.reset();
  }

  const Way& way() const { return way_; }

 private:
  /// From the last address to the first.
  void connect_to_any(std::vector<Address> addresses) {
    if (closed_) return;
    const tcp::endpoint endpoint(asio::ip::make_address(addresses.back().host),
                                 addresses.back().port);
    dialled_ = addresses.back();
    addresses.pop_back();
    auto next = [self = shared_from_this(), rest = std::move(addresses)](std::error_code error) {
      if (error) return rest.empty() ? self->lose(error) : self->connect_to_any(rest);
      if (!self->closed_) self->on_connected();
    };
    if (const std::error_code error = socket_.create(endpoint.protocol())) {
      return asio::post(loop_.context(), [next, error] { next(error); });
    }
    socket_.async_connect(endpoint, std::move(next));
  }

  /// Looks at the first byte, and leaves it to be read. Only once the other end has spoken is it
  /// sure to have been accepted, and so to have an owner.
  void look() {
    socket_.async_receive(
        asio::buffer(reading_, 1), Socket::message_peek,
        [self = shared_from_this()](std::error_code error, size_t) {
          if (error) return self->lose(error);
          if (self->closed_ || self->lacks_descriptors()) return self->read();
          if (self->reading_[0] == kTransportMark && self->callbacks_.on_transports_socket) {
            self->callbacks_.on_transports_socket(self->socket_);
            self->closed_ = true;
            return self->drop();
          }
          self->checks_user_ ? self->check_user() : self->read();
        });
  }

  /// One is for checking the other end's user, and for telling those who come later.
  bool lacks_descriptors() {
    try {
      if (!way_.dialled || checks_user_)
        require_descriptors(1, way_.dialled ? "dialling a peer" : "accepting a peer");
    } catch (const std::runtime_error& error) {
      shortage_ = error.what();
    }
    return shortage_.has_value();
  }

  void check_user() {
    loop_.offload([way = way_, weak = weak_from_this()]() -> std::function<void()> {
      return [weak, user = find_peers_user(way.local, way.remote)] {
        const auto self = weak.lock();
        if (!self) return;
        if (!self->closed_ && user != geteuid()) self->turn_away(user.has_value());
        self->read();
      };
    });
  }

  void turn_away(bool known) {
    const core::Failure failure =
        known ? core::Failure{ErrorCode::kRefused,
                              "the two ends run as different users, and without a token only one "
                              "gets in; give both the same token"}
              : core::Failure{ErrorCode::kPeerLost,
                              "it has gone, or /proc/net does not show whose it is"};
    framing_.put(core::Refusal{failure});
    close();
    callbacks_.on_down(failure);
  }

  /// A key exchange takes longer than a small transfer, so the loop goes on meanwhile. Nothing is
  /// read until the step is back.
  void shake_hands(std::vector<uint8_t> received) {
    loop_.compute([handshake = handshake_, received = std::move(received),
                   weak = weak_from_this()]() -> std::function<void()> {
      if (weak.expired()) return [] {};
      return [weak, step = handshake->take(received)]() mutable {
        if (const auto self = weak.lock()) self->on_step(std::move(step));
      };
    });
  }

  void on_step(Handshake::Step step) {
    if (!connected_) return;
    if (closed_) return read();
    if (step.retries && way_.dialled) {
      drop();
      return connect_to_any({dialled_});
    }
    handshake_bytes_.insert(handshake_bytes_.end(), step.out.begin(), step.out.end());
    if (step.refusal) {
      close();
      callbacks_.on_down(
          {step.retries ? ErrorCode::kPeerLost : ErrorCode::kRefused, *step.refusal});
    } else if (step.tls) {
      handshake_.reset();
      framing_.secure(std::move(step.tls), std::move(step.plain));
      if (callbacks_.on_connected) callbacks_.on_connected();
      deliver({});
    }
    write();
    read();
  }

  void write() {
    if (!connected_ || !writing_.empty()) return;
    if (!handshake_bytes_.empty()) writing_ = std::exchange(handshake_bytes_, {});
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
                              error ? self->lose(error) : self->on_read(bytes);
                            });
  }

  void on_read(size_t bytes) {
    const std::span<const uint8_t> received = std::span(reading_).first(bytes);
    try {
      if (!closed_) framing_.check_greeting(received);
    } catch (const TransferError& error) {
      give_up(error);
    }
    if (handshake_ && !closed_) return shake_hands({received.begin(), received.end()});
    if (!closed_) deliver(received);
    if (bytes == reading_.size()) reading_.resize(std::min(2 * bytes, kMostReadBytes));
    read();
  }

  void deliver(std::span<const uint8_t> received) {
    try {
      framing_.feed(received);
      while (!closed_) {
        const std::optional<core::Message> message = framing_.next(callbacks_.max_message_bytes);
        if (!message) break;
        if (shortage_) throw TransferError(ErrorCode::kTransport, *shortage_);
        callbacks_.on_message(*message);
      }
    } catch (const TransferError& error) {
      give_up(error);
    }
  }

  void give_up(const TransferError& error) {
    if (error.code() == ErrorCode::kTransport)
      framing_.put(core::Refusal{{error.code(), error.what()}});
    close();
    callbacks_.on_down({error.code(), error.what()});
  }

  void lose(std::error_code error) {
    if (error == std::errc::too_many_files_open)
      return lose("no file descriptor is free for dialling it; raise `ulimit -n`",
                  ErrorCode::kTransport);
    lose(error == asio::error::eof ? kHungUp : error.message());
  }

  void lose(const std::string& reason, ErrorCode code = ErrorCode::kPeerLost) {
    drop();
    if (std::exchange(closed_, true)) return;
    callbacks_.on_down({code, reason});
  }

  EventLoop& loop_;
  Socket socket_;
  asio::steady_timer close_timer_;
  Framing framing_;
  std::shared_ptr<Handshake> handshake_;  // until it is over
  std::vector<uint8_t> handshake_bytes_;  // due to the network
  Address dialled_;
  Way way_;
  bool checks_user_;
  std::optional<std::string> shortage_;
  Callbacks callbacks_;
  std::shared_ptr<void> lingering_;
  std::vector<uint8_t> reading_ = std::vector<uint8_t>(kLeastReadBytes);
  std::vector<uint8_t> writing_;
  bool connected_ = false;
  bool flush_due_ = false;
  bool closed_ = false;
};

Link Link::dial(EventLoop& loop, const Address& address, const Key& key, Callbacks callbacks) {
  auto stream = std::make_shared<Stream>(loop, Socket(loop.context().get_executor()), key,
                                         Tls::Side::kClient);
  stream->set_callbacks(std::move(callbacks));
  stream->connect(address);
  return Link(std::move(stream));
}

Link::~Link() {
  try {
    if (stream_) stream_->close();
  } catch (const std::bad_alloc&) {
    stream_->drop();
  }
}

void Link::start(Callbacks callbacks) {
  stream_->set_callbacks(std::move(callbacks));
  stream_->on_connected();
}

void Link::send(const core::Message& message) { stream_->send(message); }

const Way& Link::way() const { return stream_->way(); }

Listener::Listener(EventLoop& loop, const Address& resolved, const Key& key,
                   const std::function<void(Link)>& on_link) {
  try {
    acceptor_ =
        std::make_unique<Acceptor>(loop.context(), resolved, [&loop, key, on_link](Socket socket) {
          on_link(Link(
              std::make_shared<Link::Stream>(loop, std::move(socket), key, Tls::Side::kServer)));
        });
    address_ = {resolved.host, acceptor_->port()};
  } catch (const std::system_error& error) {
    throw std::runtime_error(
        fmt::format("cannot listen on {}: {}", resolved.to_string(), error.code().message()));
  }
}

Listener::~Listener() = default;

}  // namespace kvferry::net
