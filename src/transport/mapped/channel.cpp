// Within one machine, the receiver reads the sender's memory: on the GPU its pool, and on the host
// its staging, which leaves nothing to carry but word of where a chunk lies.

#include <unistd.h>

#include <future>
#include <stdexcept>
#include <utility>

#include "transport/mapped/pools.h"
#include "transport/mapped/shared_memory.h"
#include "transport/outstanding.h"
#include "transport/signals.h"
#include "transport/transports.h"

namespace kvferry::transport {
namespace {

using core::ChunkId;
using core::Lane;

[[noreturn]] void refuse_signal() {
  throw std::runtime_error("the peer sent a signal out of turn");
}

class MappedSender final : public Channel {
 public:
  MappedSender(const NodeResources& node, bool direct, Outbox& outbox)
      : node_(node), direct_(direct), outbox_(outbox), lent_(outbox) {}

  void on_signal(std::string_view bytes) override {
    const signal::BodyUnion body = signal::decode(bytes);
    if (body.AsMapRequest() != nullptr) return offer();
    if (body.AsChunkFreed() == nullptr) refuse_signal();
    lent_.answer(ChunkId{body.AsChunkFreed()->chunk}, true);
  }

  std::optional<core::Paths> paths() const override { return std::nullopt; }

  void send(const Chunk& chunk) override {
    lent_.add(chunk);
    outbox_.signals.push_back(signal::encode(
        signal::ChunkReadyT{.chunk = core::number(chunk.id),
                            .offset = chunk.bytes.data() - node_.staging[Lane::kHost].data(),
                            .bytes = std::ssize(chunk.bytes),
                            .packed = chunk.packed}));
  }

  void receive(const Chunk& /*room*/) override {
    throw std::logic_error("a sender cannot receive");
  }
  void withdraw(ChunkId /*id*/) override {}
  Activity poll() override { return Activity::kIdle; }
  void close() override { lent_.fail_all(); }
  bool closed() const override { return true; }

 private:
  void offer() {
    signal::MapOfferT offer{.process = getpid(), .descriptor = *node_.staging_descriptor};
    try {
      if (direct_) export_pools(node_, offer);
    } catch (const std::runtime_error& error) {
      offer.shortfall = std::string(error.what()) + "; only memory from cudaMalloc can be mapped";
    }
    outbox_.signals.push_back(signal::encode(std::move(offer)));
  }

  const NodeResources& node_;
  bool direct_;
  Outbox& outbox_;
  Outstanding lent_;
};

class MappedReceiver final : public Channel {
 public:
  MappedReceiver(const NodeResources& node, core::Hello peer, bool direct, Outbox& outbox)
      : node_(node), peer_(std::move(peer)), direct_(direct), outbox_(outbox), expected_(outbox) {
    outbox_.signals.push_back(signal::encode(signal::MapRequestT{}));
  }

  void on_signal(std::string_view bytes) override {
    const signal::BodyUnion body = signal::decode(bytes);
    if (!staging_ && body.AsMapOffer() != nullptr) return map(*body.AsMapOffer());
    if (!staging_ || body.AsChunkReady() == nullptr) refuse_signal();
    on_ready(*body.AsChunkReady());
  }

  std::optional<core::Paths> paths() const override {
    if (!staging_) return std::nullopt;
    core::Paths paths;
    paths[Lane::kHost] = "mapped/host";
    if (pools_) paths[Lane::kDirect] = "mapped/gpu";
    return paths;
  }

  std::string shortfall() const override { return shortfall_; }
  std::shared_ptr<const MappedPools> pools() const override { return pools_; }

  void send(const Chunk& /*chunk*/) override { throw std::logic_error("a receiver cannot send"); }
  void receive(const Chunk& room) override { expected_.add(room); }
  void withdraw(ChunkId id) override { expected_.answer(id, false); }

  void consumed(ChunkId id) override {
    outbox_.signals.push_back(signal::encode(signal::ChunkFreedT{.chunk = core::number(id)}));
  }

  Activity poll() override {
    if (!closing_ || closed()) return Activity::kIdle;
    // Copies that still run hold the mappings too.
    if (!unmapping_.valid() && staging_.use_count() <= 1 && pools_.use_count() <= 1) unmap();
    return Activity::kWaiting;
  }

  void close() override {
    expected_.fail_all();
    closing_ = true;
  }

  bool closed() const override {
    return unmapping_.valid() &&
           unmapping_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

 private:
  void map(const signal::MapOfferT& offer) {
    gpu::Buffer staging = map_shared_memory(peer_.node, offer.process, offer.descriptor);
    if (node_.device.is_cuda()) staging = staging.registered();
    staging_ = std::make_shared<gpu::Buffer>(std::move(staging));
    try {
      if (direct_) pools_ = map_pools(offer);
    } catch (const std::runtime_error& error) {
      shortfall_ = error.what();
    }
  }

  /// CUDA may wait for all of the GPU's work before it unmaps, which the node's thread must not.
  void unmap() {
    unmapping_ =
        std::async(std::launch::async, [device = node_.device, staging = std::move(staging_),
                                        pools = std::move(pools_)]() mutable {
          const gpu::DeviceScope scope(device);
          pools.reset();
          staging.reset();
        });
  }

  std::shared_ptr<const MappedPools> map_pools(const signal::MapOfferT& offer) const {
    if (auto pools = find_pools_in_process(peer_.node)) {
      if (pools->empty() || pools->begin()->second.device == node_.device) return pools;
      throw std::runtime_error("the two are in one process but on different GPUs");
    }
    if (offer.planes.empty()) throw std::runtime_error(offer.shortfall);
    return import_pools(peer_.shard, offer);
  }

  void on_ready(const signal::ChunkReadyT& ready) {
    constexpr int64_t kAlignment = 256;
    const auto size = static_cast<int64_t>(staging_->size());
    if (ready.offset < 0 || ready.offset % kAlignment != 0 || ready.bytes < 0 ||
        ready.bytes > size - ready.offset) {
      throw std::runtime_error("the sender named a chunk outside its staging memory");
    }
    std::optional<Chunk> chunk = expected_.take(ChunkId{ready.chunk});
    if (!chunk) return consumed(ChunkId{ready.chunk});
    chunk->bytes = {staging_->data() + ready.offset, static_cast<size_t>(ready.bytes)};
    chunk->packed = ready.packed;
    outbox_.carried.push_back({*chunk, true, staging_});
  }

  const NodeResources& node_;
  core::Hello peer_;
  bool direct_;
  Outbox& outbox_;
  Outstanding expected_;
  std::shared_ptr<gpu::Buffer> staging_;
  std::shared_ptr<const MappedPools> pools_;
  bool closing_ = false;
  std::future<void> unmapping_;
  std::string shortfall_;
};

class MappedTransport final : public Transport {
 public:
  explicit MappedTransport(const NodeResources& node) : node_(node) {
    if (!sends()) return;
    if (!node.staging_descriptor) throw std::runtime_error("this system has no shared memory");
    listing_ = share_pools_in_process(node);
  }

  std::unique_ptr<Channel> open(const ChannelSetup& setup, Outbox& outbox) override {
    if (sends()) return std::make_unique<MappedSender>(node_, setup.direct, outbox);
    return std::make_unique<MappedReceiver>(node_, setup.peer, setup.direct, outbox);
  }

 private:
  bool sends() const { return node_.hello.shard.role == core::Role::kSender; }

  const NodeResources& node_;
  std::shared_ptr<void> listing_;
};

}  // namespace

std::unique_ptr<Transport> make_mapped_transport(const NodeResources& node) {
  return std::make_unique<MappedTransport>(node);
}

}  // namespace kvferry::transport
