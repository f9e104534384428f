#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/protocol/messages.h"
#include "gpu/device.h"
#include "kvferry/cache.h"
#include "net/address.h"
#include "net/event_loop.h"

// The one interface behind which UCX, NCCL and mapped memory carry chunks.

namespace kvferry::transport {

/// A staging slot with a chunk in it, or on a receiver with room for one.
struct Chunk {
  core::ChunkId id{};
  core::Lane lane{};
  std::span<std::byte> bytes;
  /// It has a checksum or is compressed.
  bool packed = false;
};

/// The answer to a `send` or a `receive`.
struct Carried {
  /// On a receiver, `bytes` is what has arrived. It need not lie in the slot that was offered.
  Chunk chunk;
  bool whole = false;
  /// Keeps `bytes` mapped where they lie in the sender's memory.
  std::shared_ptr<const void> mapping = {};
};

/// What a channel has to tell its owner, who empties it. No channel ever calls back.
struct Outbox {
  /// For the channel's other end.
  std::vector<std::string> signals;
  std::vector<Carried> carried;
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

/// One end of a data path from one sender to one receiver. It belongs to the node's thread. A call
/// that throws is a fault of the channel.
class Channel {
 public:
  virtual ~Channel() = default;

  virtual void on_signal(std::string_view bytes) = 0;
  /// On a receiver, the lanes that it serves. Empty while it is opening.
  virtual std::optional<core::Paths> paths() const = 0;
  /// Why it does not serve the direct lane, if it was asked to.
  virtual std::string shortfall() const { return ""; }
  /// On a receiver that is served the direct lane. They stay mapped while a copy of this exists.
  virtual std::shared_ptr<const MappedPools> pools() const { return nullptr; }

  // Each is answered exactly once, and from then on the channel leaves the slot alone.
  virtual void send(const Chunk& chunk) = 0;
  virtual void receive(const Chunk& room) = 0;
  /// Answers a `receive` now, unless its chunk has begun to arrive.
  virtual void withdraw(core::ChunkId id) = 0;
  /// The receiver has no more use for the bytes of a whole chunk.
  virtual void consumed(core::ChunkId /*id*/) {}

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
  /// Each holds all of its lane's slots.
  core::ByLane<gpu::Buffer> staging;
  /// The file behind the host staging, where other processes may map it.
  std::optional<int> staging_descriptor;
  /// The one that the node was told to use. Without one, data takes that of the link to its peer.
  std::optional<net::Interface> interface;
  int max_sms = 0;
};

struct ChannelSetup {
  net::EventLoop& loop;
  const core::Hello& peer;
  net::Interface interface;
  /// Whether the two may use the direct lane.
  bool direct = false;
};

/// One node's use of one library. It outlives its channels.
class Transport {
 public:
  virtual ~Transport() = default;

  /// The receiver's end signals first, and the sender opens its end when it hears that.
  virtual std::unique_ptr<Channel> open(const ChannelSetup& setup, Outbox& outbox) = 0;
};

}  // namespace kvferry::transport
