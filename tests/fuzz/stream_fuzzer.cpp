// Sends any bytes down a stream of the TCP transport, over loopback, from a peer that has its key.

#include <asio/co_spawn.hpp>
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <array>

#include "fuzz/promise.h"
#include "transport/tcp/bundle.h"
#include "transport/tcp/connection.h"

namespace kvferry::transport::tcp {
namespace {

using fuzz::insist;
using Bytes = std::vector<std::byte>;

/// Each is an allocation of its own, so that the sanitizer sees a write past it.
struct Room {
  Bytes staging = Bytes(64);
  std::array<Bytes, 2> pages{Bytes(16), Bytes(24)};
  int answers = 0;
};

/// A receiver with room for a few chunks, and the far end of its one stream.
class Rig {
 public:
  Rig() {
    asio::ip::tcp::acceptor acceptor(context_, {asio::ip::address_v4::loopback(), 0});
    insist(!peer_.socket().create(asio::ip::tcp::v4()), "there is a socket");
    peer_.socket().connect(acceptor.local_endpoint());
    // Or each input would leave a port in TIME_WAIT.
    peer_.socket().set_option(net::Socket::linger(true, 0));
    net::Socket accepted(context_.get_executor());
    const auto accept = [&] {
      return accept4(acceptor.native_handle(), nullptr, nullptr, SOCK_CLOEXEC);
    };
    insist(!accepted.adopt(asio::ip::tcp::v4(), accept), "there is a connection");
    accepted.set_option(net::Socket::linger(true, 0));
    bundle_->adopt(std::move(accepted));
    await(peer_.authenticate(key_, net::TlsKey::Side::kClient, false));
    for (uint64_t id = 0; id < rooms_.size(); ++id) {
      Chunk chunk{.id = core::ChunkId{id}, .bytes = rooms_[id].staging};
      if (id % 2 == 1) chunk.pages = {rooms_[id].pages[0], rooms_[id].pages[1]};
      bundle_->carry(chunk);
    }
  }

  void send(Bytes bytes) {
    Runs runs({bytes});
    if (!bytes.empty()) await(peer_.write(runs, false));
    collect();
  }

  void withdraw(uint64_t id) { bundle_->withdraw(core::ChunkId{id}); }

  void wind_up() {
    bundle_->close();
    insist(collect(), "closing waits for no peer");
    insist(std::ranges::all_of(rooms_, [](const Room& room) { return room.answers == 1; }),
           "every chunk is answered once");
  }

 private:
  void await(asio::awaitable<void> work) {
    bool ended = false;
    asio::co_spawn(context_, std::move(work), [&](const std::exception_ptr&) { ended = true; });
    while (!ended) context_.run_one();
  }

  bool collect() {
    context_.poll();
    Outbox outbox;
    const bool closed = bundle_->collect(outbox);
    for (const core::Carried& carried : outbox.carried) {
      Room& room = rooms_.at(core::number(carried.id));
      ++room.answers;
      insist(carried.bytes.data() == room.staging.data() &&
                 carried.bytes.size() <= room.staging.size(),
             "a chunk lies in its own buffer");
      // From now on, a write is a use after free.
      room.staging = Bytes();
      room.pages = {};
    }
    return closed;
  }

  asio::io_context context_{1};
  asio::executor_work_guard<asio::io_context::executor_type> work_{context_.get_executor()};
  const std::vector<uint8_t> secret_ = std::vector<uint8_t>(net::TlsKey::kBytes, 7);
  const net::TlsKey key_{secret_};
  Connection peer_{net::Socket(context_.get_executor())};
  std::shared_ptr<Bundle> bundle_ =
      std::make_shared<Bundle>(Bundle::Setup{.key = secret_, .notify = [] {}});
  std::array<Room, 4> rooms_;
};

}  // namespace
}  // namespace kvferry::transport::tcp

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  kvferry::transport::tcp::Rig rig;
  while (input.remaining_bytes() > 0) {
    if (input.ConsumeIntegralInRange(0, 3) == 3) rig.withdraw(input.ConsumeIntegralInRange(0, 3));
    rig.send(input.ConsumeBytes<std::byte>(input.ConsumeIntegralInRange(1, 128)));
  }
  rig.wind_up();
  return 0;
}
