// Chunks over TCP connections to the port that the control link went to, dialled by whoever dialled
// that. So whatever address, firewall or NAT carries the link carries these.

#include <asio/executor_work_guard.hpp>
#include <asio/post.hpp>
#include <asio/read.hpp>
#include <openssl/rand.h>

#include <algorithm>
#include <list>
#include <map>
#include <thread>

#include "base/log.h"
#include "base/thread.h"
#include "net/descriptors.h"
#include "transport/signals.h"
#include "transport/tcp/bundle.h"

namespace kvferry::transport {
namespace tcp {
namespace {

/// Connections that have yet to say their names, and may be anyone's.
constexpr int64_t kMaxArrivals = 1024;

/// A thread moves 2 to 5 GB/s. The other cores are for the copies and for the program.
size_t choose_thread_count() { return std::clamp<size_t>(net::count_cores() / 2, 1, 8); }

/// With default socket buffers a stream has some 3 MB in flight, which is 2 ms of 10 Gb/s.
size_t choose_stream_count(core::Duration round_trip) {
  const auto for_distance = static_cast<size_t>(round_trip / std::chrono::microseconds(1500)) + 1;
  return std::min(std::max(choose_thread_count(), for_distance), Bundle::kMaxStreams);
}

class TcpTransport final : public Transport {
 public:
  explicit TcpTransport(const NodeResources& node) : node_(node) {}

  ~TcpTransport() override {
    for (Worker& worker : workers_) worker.context.stop();
    for (Worker& worker : workers_) worker.thread.join();
    // What is left on one worker may own sockets of another.
    for (Worker& worker : workers_) worker.context.shutdown();
  }

  std::unique_ptr<Channel> open(const ChannelSetup& setup, Outbox& outbox) override;

  void accept(net::Socket& socket) override {
    struct Arrival {
      net::Socket socket;
      std::shared_ptr<void> counted;
      asio::steady_timer timer{socket.get_executor(), Bundle::kOpeningTime};
      uint8_t mark = 0;
      Name name = {};
    };
    if (workers_.empty() || arrivals_.use_count() > kMaxArrivals) return;
    std::shared_ptr<Arrival> arrival;
    try {
      arrival = std::make_shared<Arrival>(Arrival{socket.moved_to(next_executor()), arrivals_});
    } catch (const std::system_error& error) {
      return log::warn("cannot take a stream: {}", error.what());
    }
    asio::post(arrival->socket.get_executor(), [this, arrival] {
      arrival->timer.async_wait([arrival](std::error_code) { arrival->socket.shut(); });
      const std::array<asio::mutable_buffer, 2> opening{asio::buffer(&arrival->mark, 1),
                                                        asio::buffer(arrival->name)};
      asio::async_read(arrival->socket, opening, [this, arrival](std::error_code error, size_t) {
        if (const auto bundle = error ? nullptr : find(arrival->name))
          bundle->adopt(std::move(arrival->socket));
        arrival->timer.cancel();
      });
    });
  }

  /// Further threads start as they are needed, and as the system allows.
  asio::any_io_executor next_executor() {
    try {
      if (++streams_made_ > workers_.size() && workers_.size() < thread_count_) add_worker();
    } catch (const std::system_error& error) {
      log::info("cannot start another thread for TCP: {}", error.what());
    }
    workers_.splice(workers_.end(), workers_, workers_.begin());
    return workers_.back().context.get_executor();
  }

  void list(const Name& name, const std::shared_ptr<Bundle>& bundle) {
    const std::lock_guard lock(mutex_);
    bundle ? void(bundles_[name] = bundle) : void(bundles_.erase(name));
  }

 private:
  struct Worker {
    // Makes the loop take its descriptors now, where their want can be reported.
    Worker() { const net::Socket first(context.get_executor()); }

    void run() {
      while (!context.stopped()) {
        try {
          context.run();
        } catch (const std::bad_alloc&) {  // NOLINT(*-empty-catch): that stream's channel times out
        }
      }
    }

    struct : asio::io_context {
      using io_context::io_context;
      using io_context::shutdown;
    } context{1};
    asio::executor_work_guard<asio::io_context::executor_type> work{context.get_executor()};
    std::thread thread;
  };

  void add_worker() {
    std::list<Worker> fresh(1);
    fresh.front().thread = start_thread("kvferry tcp", [&worker = fresh.front()] { worker.run(); });
    workers_.splice(workers_.begin(), fresh);
  }

  std::shared_ptr<Bundle> find(const Name& name) {
    const std::lock_guard lock(mutex_);
    const auto it = bundles_.find(name);
    return it == bundles_.end() ? nullptr : it->second;
  }

  const NodeResources& node_;
  const size_t thread_count_ = choose_thread_count();
  const std::shared_ptr<void> arrivals_ = std::make_shared<char>();
  std::list<Worker> workers_;  // the next to be given a stream comes first
  size_t streams_made_ = 0;
  std::mutex mutex_;
  std::map<Name, std::shared_ptr<Bundle>> bundles_;  // of the channels that are dialled
};

class TcpChannel final : public Channel {
 public:
  TcpChannel(TcpTransport& transport, const ChannelSetup& setup, bool encrypts, Outbox& outbox)
      : transport_(transport),
        way_(setup.way),
        outbox_(outbox),
        wake_(std::make_shared<std::function<void()>>(setup.wake)),
        most_streams_(choose_stream_count(way_.round_trip)),
        setup_{.sends = setup.sends(),
               .encrypts = encrypts,
               .notify = [&loop = setup.loop.context(), weak = std::weak_ptr(wake_)] {
                 asio::post(loop, [weak] {
                   if (const auto wake = weak.lock()) (*wake)();
                 });
               }} {
    if (way_.dialled) return;
    setup_.key.resize(net::TlsKey::kBytes);
    if (RAND_bytes(setup_.name.data(), sizeof setup_.name) != 1 ||
        RAND_bytes(setup_.key.data(), net::TlsKey::kBytes) != 1) {
      net::throw_last_error();
    }
    begin();
    transport_.list(setup_.name, bundle_);
    outbox_.signals.push_back(signal::encode(
        signal::TcpOfferT{.name = {setup_.name.begin(), setup_.name.end()}, .key = setup_.key}));
  }

  ~TcpChannel() override { close(); }

  void on_signal(std::string_view bytes) override {
    const signal::BodyUnion body = signal::decode(bytes);
    const signal::TcpOfferT* const offer = body.AsTcpOffer();
    if (bundle_ || offer == nullptr || offer->name.size() != sizeof(Name) ||
        offer->key.size() != net::TlsKey::kBytes) {
      signal::refuse();
    }
    std::ranges::copy(offer->name, setup_.name.begin());
    setup_.key = offer->key;
    begin();
    add_stream();
  }

  void carry(const Chunk& chunk) override {
    bundle_->carry(chunk);
    // Most peers of a wide fleet never have several chunks under way, and keep to one stream.
    if (++under_way_ > streams_ && way_.dialled && streams_ < most_streams_) add_stream();
  }

  void withdraw(core::ChunkId id) override { bundle_->withdraw(id); }

  Activity poll() override {
    const size_t before = outbox_.carried.size();
    if (bundle_) closed_ = bundle_->collect(outbox_);
    under_way_ -= outbox_.carried.size() - before;
    return Activity::kIdle;
  }

  void close() override {
    if (!way_.dialled) transport_.list(setup_.name, nullptr);
    bundle_ ? bundle_->close() : void(closed_ = true);
  }

  bool closed() const override { return closed_; }

 private:
  void begin() {
    bundle_ = std::make_shared<Bundle>(setup_);
    outbox_.paths = {{.name = setup_.encrypts ? "tls" : "tcp",
                      .encrypted = setup_.encrypts,
                      .least_run_bytes = setup_.encrypts ? 0 : 2048,
                      .deep = most_streams_ > 2,
                      .round_trip = way_.round_trip}};
  }

  void add_stream() {
    bundle_->dial(way_.remote, transport_.next_executor());
    ++streams_;
  }

  TcpTransport& transport_;
  net::Way way_;
  Outbox& outbox_;
  std::shared_ptr<std::function<void()>> wake_;
  size_t most_streams_;
  Bundle::Setup setup_;
  std::shared_ptr<Bundle> bundle_;
  size_t streams_ = 0;
  size_t under_way_ = 0;
  bool closed_ = false;
};

std::unique_ptr<Channel> TcpTransport::open(const ChannelSetup& setup, Outbox& outbox) {
  // What fails here has its cause told to the peer, which a stream that is turned away has not.
  net::require_descriptors(workers_.empty() ? 5 : 2, "a TCP channel");
  if (workers_.empty()) add_worker();
  return std::make_unique<TcpChannel>(*this, setup,
                                      node_.hello.encrypt || setup.peer->hello.encrypt, outbox);
}

}  // namespace
}  // namespace tcp

TransportKind tcp_transport() {
  return {.name = "tcp",
          .chunk_sizes = [](Device, bool) { return core::ByStaging<ChunkSizes>{{kHostChunks}}; },
          .start = [](const NodeResources& node) -> std::unique_ptr<Transport> {
            return std::make_unique<tcp::TcpTransport>(node);
          }};
}

}  // namespace kvferry::transport
