#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/protocol/actions.h"
#include "gpu/device.h"
#include "kvferry/cache.h"
#include "net/link.h"

// All that the engine knows of a transport. A new one is a folder that implements this, and a line
// in transports.cpp.

namespace kvferry::transport {

/// A buffer with a chunk in it, or on a receiver with room for one.
struct Chunk {
  core::ChunkId id{};
  core::Staging staging{};
  std::span<std::byte> bytes;
  /// It has a checksum or is compressed.
  bool packed = false;
  /// If there are any, the same bytes in order, for a path that takes pages. A receiver uses them
  /// unless the chunk comes packed.
  std::vector<std::span<std::byte>> pages = {};
  /// From any thread, before each use of the pages. Throws if their memory has been taken away.
  std::function<void()> check_pages = {};

  core::Carried carried(bool whole) const { return {id, whole, bytes, packed}; }
};

/// What a channel has to tell its owner, who empties it after each call.
struct Outbox {
  /// Once, when it is ready to be greeted. With none, it declines without a fault.
  std::optional<std::vector<core::Path>> paths;
  /// Why it lacks a path that it might have had.
  std::string shortfall;
  /// For the channel's other end.
  std::vector<std::string> signals;
  std::vector<core::Carried> carried;
  /// The channel can carry nothing more, and should be closed.
  std::optional<std::string> fault;
};

/// What something that was polled needs next, from least to most.
enum class Activity : uint8_t {
  kIdle,     ///< Nothing: it will wake the event loop.
  kWaiting,  ///< Another poll soon, because nothing will wake the loop for it.
  kBusy,     ///< Another poll at once.
};

/// A sender's caches at addresses that are valid in the receiver's process, by group.
using MappedPools = std::map<std::string, CacheLayout>;

/// One end of a way from one sender to one receiver. It belongs to the node's thread. A call that
/// throws std::runtime_error is a fault of the channel.
class Channel {
 public:
  virtual ~Channel() = default;

  virtual void on_signal(std::string_view bytes) = 0;
  /// On a receiver with a path without staging. They stay mapped while a copy of this exists.
  virtual std::shared_ptr<const MappedPools> pools() const { return nullptr; }

  /// Sends a chunk, or takes one in. Answered exactly once. A greeting for a path without staging
  /// comes with host memory, and must read the sender's pool.
  virtual void carry(const Chunk& chunk) = 0;
  /// Answers without waiting for the peer if the chunk has pages, and on a receiver also if it has
  /// not begun to arrive.
  virtual void withdraw(core::ChunkId /*id*/) {}
  /// The receiver has no more use for the bytes of a whole chunk.
  virtual void consumed(core::ChunkId /*id*/) {}

  /// Follows every other call and every `wake`, and then goes on until it says kIdle.
  virtual Activity poll() = 0;

  /// Begins to stop. Only `poll` and `closed` follow.
  virtual void close() = 0;
  /// It has answered every chunk and maps nothing of its peer's.
  virtual bool closed() const = 0;
};

/// What a node's transports are made from.
struct NodeResources {
  core::Hello hello;
  CacheGroups caches;
  /// The node's GPU, or the host.
  Device device;
  /// Each holds all the buffers of its kind.
  core::ByStaging<gpu::Buffer> staging;
  /// The file behind the host staging, where other processes may map it.
  std::optional<int> staging_descriptor;
  /// The one that the node was told to use. Without one, data takes that of the link to its peer.
  std::optional<net::Interface> interface;
  int max_sms = 0;
};

struct ChannelSetup {
  net::EventLoop& loop;
  core::PeerPtr peer;
  net::Interface interface;
  /// Of the control link.
  net::Way way;
  /// On the node's thread, asks for a poll.
  std::function<void()> wake;

  bool sends() const { return peer->role == core::Role::kSender; }
};

/// One node's use of one library. It outlives its channels.
class Transport {
 public:
  virtual ~Transport() = default;

  /// The receiver's end is opened first.
  virtual std::unique_ptr<Channel> open(const ChannelSetup& setup, Outbox& outbox) = 0;
  /// May take a connection to the node's port that is no control link.
  virtual void accept(net::Socket& /*socket*/) {}
};

/// Chunks of the usual size, unless `staging_bytes` calls for others. 0 where there are none.
struct ChunkSizes {
  int64_t usual = 0;
  int64_t most = 0;
};

/// On the host, chunks that stay in the cache between gather and wire, yet dwarf their messages.
inline constexpr ChunkSizes kHostChunks{int64_t{2} << 20, int64_t{8} << 20};
/// A GPU moves a chunk in the time that it takes to launch one, so these are large.
inline constexpr ChunkSizes kGpuChunks{int64_t{32} << 20, int64_t{256} << 20};

/// What a transport declares before it is started.
struct TransportKind {
  /// For Options::transport, and for the start of its paths' names.
  std::string_view name;
  /// Whether "auto" tries it.
  bool automatic = true;
  /// A sender's host staging must be memory that other processes can map.
  bool maps_staging = false;
  /// Where a channel may need longer than usual.
  core::Duration opening_time = {};
  /// For a node whose caches are on that device. `confined` says that no other transport will be
  /// tried, and that all peers are on this machine.
  core::ByStaging<ChunkSizes> (*chunk_sizes)(Device device, bool confined) = nullptr;
  /// Throws std::runtime_error with the reason why it cannot work on this node. The node's GPU is
  /// current, and `node` outlives the result.
  std::unique_ptr<Transport> (*start)(const NodeResources& node) = nullptr;
};

}  // namespace kvferry::transport
