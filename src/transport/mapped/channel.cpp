// Within one machine, the receiver reads the sender's memory: on the GPU its pool, and on the host
// its staging or long runs of its pages. That leaves nothing to carry but word of where a chunk
// lies.

#include "transport/channel.h"

#include <asio/io_context.hpp>
#include <asio/post.hpp>
#include <unistd.h>

#include <bit>
#include <future>
#include <list>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "base/log.h"
#include "transport/mapped/gpu_share.h"
#include "transport/mapped/page_readers.h"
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

/// The kernel pins each run by itself. For shorter ones, two copies through staging cost less.
constexpr int64_t kLeastRunBytes = 24 << 10;

std::vector<core::Path> paths_of(bool reads_pages, bool reads_pool, int max_sms = 0) {
  std::vector<core::Path> paths{{.name = "mapped/host",
                                 .local = true,
                                 .in_place = true,
                                 .least_run_bytes = reads_pages ? kLeastRunBytes : 0}};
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

class MappedSender final : public Channel {
 public:
  MappedSender(const NodeResources& node, bool reads_pool, Outbox& outbox)
      : node_(node), reads_pool_(reads_pool), outbox_(outbox), lent_(outbox) {
    offer();
  }

  void on_signal(std::string_view bytes) override {
    const signal::BodyUnion body = signal::decode(bytes);
    if (body.AsMapAnswer() != nullptr && !std::exchange(answered_, true)) {
      outbox_.paths = paths_of(body.AsMapAnswer()->reads_pages, reads_pool_);
      return;
    }
    if (body.AsChunkFreed() == nullptr) signal::refuse();
    lent_.answer(ChunkId{body.AsChunkFreed()->chunk}, true);
  }

  void carry(const Chunk& chunk) override {
    lent_.add(chunk);
    if (!chunk.pages.empty()) return name_pages(chunk);
    outbox_.signals.push_back(signal::encode(
        signal::ChunkReadyT{.chunk = core::number(chunk.id),
                            .offset = chunk.bytes.data() - node_.staging[Staging::kHost].data(),
                            .bytes = std::ssize(chunk.bytes),
                            .packed = chunk.packed}));
  }

  /// The receiver may still be reading the pages, but the sender will not confirm what it got.
  void withdraw(ChunkId id) override { lent_.answer(id, false); }

  Activity poll() override { return Activity::kIdle; }
  void close() override { lent_.fail_all(); }
  bool closed() const override { return true; }

 private:
  void offer() {
    signal::MapOfferT offer{.process = getpid(),
                            .descriptor = *node_.staging_descriptor,
                            .id_address = std::bit_cast<uint64_t>(&node_.hello.node)};
    try {
      if (reads_pool_) export_pools(node_, offer);
    } catch (const std::runtime_error& error) {
      offer.shortfall = std::string(error.what()) + "; only memory from cudaMalloc can be mapped";
    }
    outbox_.signals.push_back(signal::encode(std::move(offer)));
  }

  void name_pages(const Chunk& chunk) {
    try {
      chunk.check_pages();
    } catch (const std::invalid_argument& error) {
      throw std::runtime_error(error.what());
    }
    signal::ChunkInPagesT where{.chunk = core::number(chunk.id)};
    for (const std::span<std::byte> run : chunk.pages) {
      where.runs.emplace_back(std::bit_cast<uint64_t>(run.data()), run.size());
    }
    outbox_.signals.push_back(signal::encode(std::move(where)));
  }

  const NodeResources& node_;
  bool reads_pool_;
  Outbox& outbox_;
  Outstanding lent_;
  bool answered_ = false;
};

class MappedReceiver final : public Channel {
 public:
  MappedReceiver(const NodeResources& node, const ChannelSetup& setup, bool reads_pool,
                 PageReaders& readers, Outbox& outbox)
      : node_(node),
        peer_(setup.peer->hello),
        loop_(setup.loop),
        wake_(std::make_shared<std::function<void()>>(setup.wake)),
        readers_(readers),
        reads_pool_(reads_pool),
        outbox_(outbox),
        expected_(outbox) {}

  ~MappedReceiver() override {
    for (const Read& read : reads_) read.end.wait();
  }

  void on_signal(std::string_view bytes) override {
    const signal::BodyUnion body = signal::decode(bytes);
    if (body.AsMapOffer() != nullptr && !std::exchange(offered_, true)) {
      process_ = body.AsMapOffer()->process;
      mapping_ = std::async(std::launch::async, &MappedReceiver::map, this, *body.AsMapOffer());
      return;
    }
    if (reads_pages_ && body.AsChunkInPages() != nullptr) return read(*body.AsChunkInPages());
    if (!staging_ || body.AsChunkReady() == nullptr) signal::refuse();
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
    collect_reads();
    if (!closing_ || closed() || !reads_.empty()) return Activity::kIdle;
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
    bool reads_pages = false;
    int max_sms = 0;
    std::string shortfall;
  };

  /// It waits for no peer, so a withdrawal lets it end.
  struct Read {
    core::Carried carried;
    std::future<void> end;
  };

  /// On a thread of its own, since pinning and importing take tens of milliseconds.
  Mapping map(const signal::MapOfferT& offer) const {
    Mapping mapping;
    try {
      const gpu::DeviceScope scope(node_.device);
      gpu::Buffer staging = map_shared_memory(peer_.node, offer.process, offer.descriptor);
      if (node_.device.is_cuda()) staging = staging.registered();
      mapping.staging = std::make_shared<gpu::Buffer>(std::move(staging));
      // A GPU's copy reads the sender's staging as it is, and would save nothing.
      mapping.reads_pages = !node_.device.is_cuda() && can_read_process(offer);
      if (!reads_pool_) return mapping;
      if (!offer.gpu.empty()) mapping.max_sms = multiprocessors_for(gpu::link_to(offer.gpu));
      mapping.pools = map_pools(offer);
    } catch (const std::runtime_error& error) {
      mapping.shortfall = error.what();
    }
    return mapping;
  }

  bool can_read_process(const signal::MapOfferT& offer) const {
    core::NodeId id{};
    try {
      read_process(offer.process, {{std::bit_cast<void*>(offer.id_address), sizeof id}},
                   {{&id, sizeof id}});
    } catch (const std::runtime_error& error) {
      log::info("every chunk from {} takes two copies: {}", peer_.shard.name(), error.what());
    }
    return id == peer_.node;
  }

  void take_mapping() {
    Mapping mapping = mapping_.get();
    staging_ = std::move(mapping.staging);
    pools_ = std::move(mapping.pools);
    reads_pages_ = mapping.reads_pages;
    outbox_.signals.push_back(signal::encode(signal::MapAnswerT{.reads_pages = reads_pages_}));
    outbox_.shortfall = std::move(mapping.shortfall);
    outbox_.paths = staging_ ? paths_of(reads_pages_, pools_ != nullptr, mapping.max_sms)
                             : std::vector<core::Path>();
  }

  /// CUDA may wait for all of the GPU's work before it unmaps, which the node's thread must not.
  void unmap() try {
    unmapping_ =
        std::async(std::launch::async, [device = node_.device, staging = std::move(staging_),
                                        pools = std::move(pools_)]() mutable {
          const gpu::DeviceScope scope(device);
          pools.reset();
          staging.reset();
        });
  } catch (const std::system_error&) {
    // Without a thread, they have been unmapped here.
    std::promise<void> done;
    done.set_value();
    unmapping_ = done.get_future();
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

  void read(const signal::ChunkInPagesT& where) {
    const std::optional<Chunk> chunk = expected_.take(ChunkId{where.chunk});
    if (!chunk) return consumed(ChunkId{where.chunk});
    std::vector<iovec> from;
    size_t bytes = 0;
    for (const signal::MappedRun& run : where.runs) {
      from.push_back({std::bit_cast<void*>(run.address()), run.bytes()});
      bytes += run.bytes();
    }
    core::Carried carried{.id = chunk->id,
                          .bytes = chunk->bytes.first(std::min(bytes, chunk->bytes.size())),
                          .in_pages = !chunk->pages.empty()};
    std::vector<iovec> to;
    for (const std::span<std::byte> run : chunk->pages) to.push_back({run.data(), run.size()});
    if (to.empty()) to.push_back({carried.bytes.data(), carried.bytes.size()});

    auto copy = [process = process_, from = std::move(from), to = std::move(to),
                 check = chunk->check_pages]() mutable {
      if (check) check();
      read_process(process, std::move(from), std::move(to));
    };
    auto notify = [&loop = loop_.context(), weak = std::weak_ptr(wake_)] {
      asio::post(loop, [weak] {
        if (const auto wake = weak.lock()) (*wake)();
      });
    };
    try {
      reads_.push_back({carried, readers_.start(std::move(copy), std::move(notify))});
    } catch (const std::system_error&) {
      outbox_.carried.push_back(carried);
      throw;
    }
  }

  void collect_reads() {
    reads_.remove_if([&](Read& read) {
      if (!is_ready(read.end)) return false;
      try {
        read.end.get();
        read.carried.whole = true;
      } catch (const std::exception& error) {
        outbox_.fault = error.what();
      }
      outbox_.carried.push_back(read.carried);
      return true;
    });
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
  net::EventLoop& loop_;
  std::shared_ptr<std::function<void()>> wake_;
  PageReaders& readers_;
  bool reads_pool_;
  Outbox& outbox_;
  Outstanding expected_;
  std::shared_ptr<gpu::Buffer> staging_;
  std::shared_ptr<const MappedPools> pools_;
  int process_ = 0;
  bool reads_pages_ = false;
  std::list<Read> reads_;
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
    return std::make_unique<MappedReceiver>(node_, setup, reads_pool, readers_, outbox);
  }

 private:
  const NodeResources& node_;
  std::shared_ptr<void> listing_;
  PageReaders readers_;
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
