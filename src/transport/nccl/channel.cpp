// Chunks by ncclSend and ncclRecv, on a communicator for each pair of nodes.
//
// NCCL matches by order, cannot cancel, and spins on the GPU while it waits. So the sender first
// says that a chunk is gathered and how large it is; the receiver posts a receive of just that size
// and says so; and the sender posts its sends in the order of those answers. Whatever is posted
// then runs to its end, even after a cancel, or the communicator is aborted.

#include "transport/channel.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <deque>
#include <stdexcept>
#include <utility>

#include "base/log.h"
#include "base/thread.h"
#include "transport/nccl/library.h"
#include "transport/outstanding.h"
#include "transport/signals.h"

namespace kvferry::transport {
namespace {

using core::ChunkId;
using core::Staging;

constexpr int kSenderRank = 0;
constexpr int kReceiverRank = 1;
/// Fills several 400 Gb/s links.
constexpr int kDefaultBlocks = 8;

/// A communicator and all the memory that its kernels may touch, which therefore outlives a node
/// that has stopped waiting for the abort.
struct Communicator {
  ncclComm_t handle = nullptr;
  Device device;
  gpu::OwnedStream stream;
  core::ByStaging<gpu::Buffer> staging;
};

class NcclChannel final : public Channel {
 public:
  NcclChannel(const NodeResources& node, bool sends, Outbox& outbox)
      : nccl_(NcclLibrary::get()),
        sends_(sends),
        max_blocks_(node.max_sms > 0 ? node.max_sms : kDefaultBlocks),
        outbox_(outbox),
        unposted_(outbox),
        communicator_(new Communicator{nullptr, node.device, gpu::OwnedStream(),

                                       node.staging}) {
    if (sends_) return;
    ncclUniqueId id{};
    nccl_.check(nccl_.ncclGetUniqueId(&id), "naming a communicator");
    outbox_.signals.push_back(
        signal::encode(signal::NcclIdT{.id = {std::begin(id.internal), std::end(id.internal)}}));
    join(id);
  }

  ~NcclChannel() override { close(); }

  void on_signal(std::string_view bytes) override {
    const signal::BodyUnion body = signal::decode(bytes);
    const bool joined = communicator_->handle != nullptr;
    if (const auto* const named = body.AsNcclId();
        named != nullptr && !joined && named->id.size() == sizeof(ncclUniqueId)) {
      ncclUniqueId id{};
      std::ranges::copy(named->id, id.internal);
      join(id);
    } else if (!sends_ && body.AsChunkReady() != nullptr) {
      on_ready(*body.AsChunkReady());
    } else if (sends_ && joined && body.AsChunkWanted() != nullptr) {
      const std::optional<Chunk> chunk = unposted_.take(ChunkId{body.AsChunkWanted()->chunk});
      if (!chunk) throw std::runtime_error("the receiver wants a chunk that was not announced");
      operations_.push_back({*chunk});
    } else if (sends_ && body.AsChunkFreed() != nullptr) {
      unposted_.answer(ChunkId{body.AsChunkFreed()->chunk}, true);
    } else {
      signal::refuse();
    }
  }

  void carry(const Chunk& chunk) override {
    unposted_.add(chunk);
    if (!sends_) return;
    outbox_.signals.push_back(signal::encode(signal::ChunkReadyT{.chunk = core::number(chunk.id),
                                                                 .bytes = std::ssize(chunk.bytes),
                                                                 .packed = chunk.packed}));
  }

  void withdraw(ChunkId id) override { unposted_.answer(id, false); }

  Activity poll() override {
    if (aborted_) return poll_closing();
    if (operations_.empty()) return Activity::kIdle;
    // An aborted kernel ends too, so an event only counts if no error shows after it.
    const bool reached = operations_.front().event && operations_.front().event->reached();
    const bool ready = is_ready();
    if (reached) finish_first();
    return (ready && post_next()) || reached ? Activity::kBusy : Activity::kWaiting;
  }

  void close() override {
    if (aborted_) return;
    unposted_.fail_all();
    aborted_ = std::make_shared<std::atomic<bool>>(false);
    // The abort may wait for other work on the GPU, which the node's thread must not.
    start_thread("kvferry abort", [&nccl = nccl_,
                                   communicator = std::shared_ptr(std::move(communicator_)),
                                   aborted = aborted_]() mutable {
      try {
        const gpu::DeviceScope scope(communicator->device);
        if (communicator->handle != nullptr) {
          // Even if this fails, the chunks are only given back once no kernel can touch them.
          const ncclResult_t result = nccl.ncclCommAbort(communicator->handle);
          if (result != ncclSuccess) {
            log::warn("NCCL could not abort a communicator: {}", nccl.ncclGetErrorString(result));
          }
        }
        gpu::synchronize(communicator->stream.get());
        communicator.reset();
      } catch (const std::runtime_error& error) {
        log::warn("{}", error.what());
      }
      *aborted = true;
    }).detach();
  }

  bool closed() const override { return aborted_ && *aborted_ && operations_.empty(); }

 private:
  struct Operation {
    Chunk chunk;
    bool posted = false;
    /// Recorded once NCCL has queued the kernel.
    std::optional<gpu::Event> event = {};
  };

  void join(const ncclUniqueId& id) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    config.minCTAs = 1;
    config.maxCTAs = max_blocks_;
    nccl_.check(nccl_.ncclCommInitRankConfig(&communicator_->handle, 2, id,
                                             sends_ ? kSenderRank : kReceiverRank, &config),
                "joining a communicator");
    // NCCL connects at the first use, which is the greeting.
    outbox_.paths = {{.name = "nccl", .max_sms = kDefaultBlocks},
                     {.name = "nccl", .staging = Staging::kGpu, .max_sms = kDefaultBlocks}};
  }

  void on_ready(const signal::ChunkReadyT& ready) {
    std::optional<Chunk> room = unposted_.take(ChunkId{ready.chunk});
    if (room && ready.bytes > 0 && ready.bytes <= std::ssize(room->bytes)) {
      room->bytes = room->bytes.first(ready.bytes);
      room->packed = ready.packed;
      operations_.push_back({*room});
      outbox_.signals.push_back(signal::encode(signal::ChunkWantedT{.chunk = ready.chunk}));
      return;
    }
    if (room) outbox_.carried.push_back(room->carried(false));
    outbox_.signals.push_back(signal::encode(signal::ChunkFreedT{.chunk = ready.chunk}));
  }

  /// Whether the communicator has finished the last call and takes another.
  bool is_ready() const {
    ncclResult_t state = ncclSuccess;
    nccl_.check(nccl_.ncclCommGetAsyncError(communicator_->handle, &state), "asking for its state");
    nccl_.check(state, connected_ ? "moving a chunk" : "connecting");
    return state == ncclSuccess;
  }

  bool post_next() {
    const auto next =
        std::ranges::find_if(operations_, [](const Operation& o) { return !o.event; });
    if (next == operations_.end()) return false;
    const Stream stream = communicator_->stream.get();
    const std::span<std::byte> bytes = next->chunk.bytes;
    if (std::exchange(next->posted, true)) {
      next->event.emplace().record(stream);
    } else if (sends_) {
      nccl_.check(nccl_.ncclSend(bytes.data(), bytes.size(), ncclUint8, kReceiverRank,
                                 communicator_->handle, stream),
                  "sending");
    } else {
      nccl_.check(nccl_.ncclRecv(bytes.data(), bytes.size(), ncclUint8, kSenderRank,
                                 communicator_->handle, stream),
                  "receiving");
    }
    return true;
  }

  void finish_first(bool whole = true) {
    connected_ |= whole;
    outbox_.carried.push_back(operations_.front().chunk.carried(whole));
    operations_.pop_front();
  }

  Activity poll_closing() {
    if (!*aborted_) return Activity::kWaiting;
    while (!operations_.empty()) finish_first(false);
    return Activity::kIdle;
  }

  const NcclLibrary& nccl_;
  bool sends_;
  int max_blocks_;
  Outbox& outbox_;
  Outstanding unposted_;
  std::deque<Operation> operations_;  // in the order that both ends share
  std::unique_ptr<Communicator> communicator_;
  bool connected_ = false;
  std::shared_ptr<std::atomic<bool>> aborted_;  // null until closing; true once that is over
};

class NcclTransport final : public Transport {
 public:
  explicit NcclTransport(const NodeResources& node) : node_(node) {
    if (!node.device.is_cuda()) throw std::runtime_error("it needs a cache on a GPU");
    NcclLibrary::get();
  }

  std::unique_ptr<Channel> open(const ChannelSetup& setup, Outbox& outbox) override {
    // NCCL has no other way to be confined. It reads this once for the whole process, so the choice
    // of a serving engine that has started NCCL stands, and so does the user's.
    setenv("NCCL_SOCKET_IFNAME", ("=" + setup.interface.name).c_str(), 0);
    return std::make_unique<NcclChannel>(node_, setup.sends(), outbox);
  }

 private:
  const NodeResources& node_;
};

}  // namespace

TransportKind nccl_transport() {
  return {.name = "nccl",
          .automatic = false,
          .opening_time = std::chrono::seconds(60),
          .chunk_sizes =
              [](Device, bool) {
                return core::ByStaging<ChunkSizes>{{kHostChunks, kGpuChunks}};
              },
          .start = [](const NodeResources& node) -> std::unique_ptr<Transport> {
            return std::make_unique<NcclTransport>(node);
          }};
}

}  // namespace kvferry::transport
