// Within one machine, the receiver reads the sender's memory: on the GPU its pool, and on the host
// its staging, which leaves nothing to carry but word of where a chunk lies.

#include "transport/channel.h"

#include <unistd.h>

#include <future>
#include <stdexcept>
#include <utility>

#include "transport/mapped/gpu_share.h"
#include "transport/mapped/pools.h"
#include "transport/mapped/shared_memory.h"
#include "transport/outstanding.h"
#include "transport/signals.h"

namespace kvferry::transport {
namespace {

using core::ChunkId;
using core::Staging;

/// These take no memory. They bound how long a cancel or another request waits, and each costs the
/// node's thread about as long as a GPU takes for 100 MB.
constexpr ChunkSizes kUnstagedChunks{int64_t{512} << 20, int64_t{512} << 20};

std::vector<core::Path> paths_of(bool reads_pool, int max_sms = 0) {
  std::vector<core::Path> paths{{.name = "mapped/host", .local = true, .in_place = true}};
  if (reads_pool) {
    paths.push_back({.name = "mapped/gpu",
                     .staging = Staging::kNone,
                     .local = true,
                     .in_place = true,
                     .max_sms = max_sms});
  }
  return paths;
}

template <typename Result>
bool is_ready(const std::future<Result>& future) {
  return future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

[[noreturn]] void refuse_signal() {
  throw std::runtime_error("the peer sent a signal out of turn");
}

class MappedSender final : public Channel {
 public:
  MappedSender(const NodeResources& node, bool reads_pool, Outbox& outbox)
      : node_(node), reads_pool_(reads_pool), outbox_(outbox), lent_(outbox) {
    offer();
  }

  void on_signal(std::string_view bytes) override {
    const signal::BodyUnion body = signal::decode(bytes);
    if (body.AsChunkFreed() == nullptr) refuse_signal();
    lent_.answer(ChunkId{body.AsChunkFreed()->chunk}, true);
  }

  void carry(const Chunk& chunk) override {
    lent_.add(chunk);
    outbox_.signals.push_back(signal::encode(
        signal::ChunkReadyT{.chunk = core::number(chunk.id),
                            .offset = chunk.bytes.data() - node_.staging[Staging::kHost].data(),
                            .bytes = std::ssize(chunk.bytes),
                            .packed = chunk.packed}));
  }

  Activity poll() override { return Activity::kIdle; }
  void close() override { lent_.fail_all(); }
  bool closed() const override { return true; }

 private:
  void offer() {
    signal::MapOfferT offer{.process = getpid(), .descriptor = *node_.staging_descriptor};
    try {
      if (reads_pool_) export_pools(node_, offer);
    } catch (const std::runtime_error& error) {
      offer.shortfall = std::string(error.what()) + "; only memory from cudaMalloc can be mapped";
    }
    outbox_.paths = paths_of(reads_pool_);
    outbox_.signals.push_back(signal::encode(std::move(offer)));
  }

  const NodeResources& node_;
  bool reads_pool_;
  Outbox& outbox_;
  Outstanding lent_;
};

class MappedReceiver final : public Channel {
 public:
  MappedReceiver(const NodeResources& node, core::Hello peer, bool reads_pool, Outbox& outbox)
      : node_(node),
        peer_(std::move(peer)),
        reads_pool_(reads_pool),
        outbox_(outbox),
        expected_(outbox) {}

  void on_signal(std::string_view bytes) override {
    const signal::BodyUnion body = signal::decode(bytes);
    if (body.AsMapOffer() != nullptr && !std::exchange(offered_, true)) {
      mapping_ = std::async(std::launch::async, &MappedReceiver::map, this, *body.AsMapOffer());
      return;
    }
    if (!staging_ || body.AsChunkReady() == nullptr) refuse_signal();
    on_ready(*body.AsChunkReady());
  }

  std::shared_ptr<const MappedPools> pools() const override { return pools_; }

  void carry(const Chunk& room) override { expected_.add(room); }
  void withdraw(ChunkId id) override { expected_.answer(id, false); }

  void consumed(ChunkId id) override {
    outbox_.signals.push_back(signal::encode(signal::ChunkFreedT{.chunk = core::number(id)}));
  }

  Activity poll() override {
    if (mapping_.valid()) {
      if (!is_ready(mapping_)) return Activity::kWaiting;
      take_mapping();
    }
    if (!closing_ || closed()) return Activity::kIdle;
    // Copies that still run hold the mappings too.
    if (!unmapping_.valid() && staging_.use_count() <= 1 && pools_.use_count() <= 1) unmap();
    return Activity::kWaiting;
  }

  void close() override {
    expected_.fail_all();
    closing_ = true;
  }

  bool closed() const override { return unmapping_.valid() && is_ready(unmapping_); }

 private:
  struct Mapping {
    std::shared_ptr<gpu::Buffer> staging;
    std::shared_ptr<const MappedPools> pools;
    int max_sms = 0;
    std::string shortfall;
  };

  /// On a thread of its own, since pinning and importing take tens of milliseconds.
  Mapping map(const signal::MapOfferT& offer) const {
    Mapping mapping;
    try {
      const gpu::DeviceScope scope(node_.device);
      gpu::Buffer staging = map_shared_memory(peer_.node, offer.process, offer.descriptor);
      if (node_.device.is_cuda()) staging = staging.registered();
      mapping.staging = std::make_shared<gpu::Buffer>(std::move(staging));
      if (!reads_pool_) return mapping;
      if (!offer.gpu.empty()) mapping.max_sms = multiprocessors_for(gpu::link_to(offer.gpu));
      mapping.pools = map_pools(offer);
    } catch (const std::runtime_error& error) {
      mapping.shortfall = error.what();
    }
    return mapping;
  }

  void take_mapping() {
    Mapping mapping = mapping_.get();
    staging_ = std::move(mapping.staging);
    pools_ = std::move(mapping.pools);
    outbox_.shortfall = std::move(mapping.shortfall);
    outbox_.paths =
        staging_ ? paths_of(pools_ != nullptr, mapping.max_sms) : std::vector<core::Path>();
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
    outbox_.carried.push_back({chunk->id,
                               false,
                               {staging_->data() + ready.offset, static_cast<size_t>(ready.bytes)},
                               ready.packed,
                               staging_});
    if (chunk->staging == Staging::kNone) touch_pools(chunk->bytes);
    outbox_.carried.back().whole = true;
  }

  void touch_pools(std::span<std::byte> room) const {
    const gpu::OwnedStream stream;
    for (const auto& [group, layout] : *pools_) {
      for (const Part& part : layout.parts) {
        if (!part.planes.empty())
          gpu::memcpy_async(room.data(), part.planes.begin()->second.base, 1, stream.get());
      }
    }
    gpu::synchronize(stream.get());
  }

  const NodeResources& node_;
  core::Hello peer_;
  bool reads_pool_;
  Outbox& outbox_;
  Outstanding expected_;
  std::shared_ptr<gpu::Buffer> staging_;
  std::shared_ptr<const MappedPools> pools_;
  bool closing_ = false;
  bool offered_ = false;
  std::future<Mapping> mapping_;
  std::future<void> unmapping_;
};

class MappedTransport final : public Transport {
 public:
  explicit MappedTransport(const NodeResources& node) : node_(node) {
    if (!core::plays(node.hello.shard.role, core::Role::kSender)) return;
    if (!node.staging_descriptor) throw std::runtime_error("this system has no shared memory");
    listing_ = share_pools_in_process(node);
  }

  std::unique_ptr<Channel> open(const ChannelSetup& setup, Outbox& outbox) override {
    const bool reads_pool = setup.peer->chunk_bytes[Staging::kNone] > 0;
    if (setup.sends()) return std::make_unique<MappedSender>(node_, reads_pool, outbox);
    return std::make_unique<MappedReceiver>(node_, setup.peer->hello, reads_pool, outbox);
  }

 private:
  const NodeResources& node_;
  std::shared_ptr<void> listing_;
};

}  // namespace

TransportKind mapped_transport() {
  return {.name = "mapped",
          .maps_staging = true,
          .chunk_sizes =
              [](Device, bool) {
                return core::ByStaging<ChunkSizes>{{kHostChunks, {}, kUnstagedChunks}};
              },
          .start = [](const NodeResources& node) -> std::unique_ptr<Transport> {
            return std::make_unique<MappedTransport>(node);
          }};
}

}  // namespace kvferry::transport
