#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/limits.h"
#include "core/cache/plan.h"
#include "core/cache/shard.h"
#include "core/protocol/lane.h"
#include "core/protocol/payload.h"
#include "core/protocol/status.h"
#include "core/types.h"

// What travels on the control links. docs/protocol.md tells the story; wire.fbs is the encoding.
// Every message may be lost, repeated or overtaken without harm to anything but a deadline.

namespace kvferry::core {

inline constexpr uint32_t kOldestVersion = 1;
inline constexpr uint32_t kNewestVersion = 1;

/// What a receiver wants of one group.
struct Want {
  std::string group;
  int32_t num_tokens = 0;
  /// Tokens before the first that it wants.
  int32_t skip_tokens = 0;
};

/// The numbers are part of the wire format.
enum class Compression : uint8_t { kAuto, kOff, kOn };

// ---- On any link ----

/// A node's first message. The two ends speak the newest version that both know.
struct Hello {
  uint32_t oldest_version = kOldestVersion;
  uint32_t newest_version = kNewestVersion;
  NodeId node{};
  Shard shard;
  Duration lease{};
  /// Where a sender listens.
  std::string address;
  /// The most that one of its chunks holds; 0 in a lane that it lacks.
  ByLane<int64_t> chunk_bytes{};
  /// What it was told to use, such as "auto".
  std::string transport;
  bool checksum = false;
  Compression compression = Compression::kAuto;
};

struct Heartbeat {};

/// The last message on a link that the other end will not serve.
struct Refusal {
  Failure failure;
};

// ---- Between a node and the coordinator ----

/// An offer, or a reservation with what it wants.
struct Claim {
  ClaimId claim{};
  std::string request;
  std::vector<Want> wants;
  /// What is left until its deadline.
  Duration timeout = kMaxDuration;
};

/// More pages that a claim covers.
struct Hold {
  ClaimId claim{};
  PageList pages;
};

struct Outcome {
  ClaimId claim{};
  std::optional<Failure> failure;
};

/// Fails a request in which the coordinator may know of no claim of this node's.
struct Cancel {
  std::string request;
  Failure failure;
};

/// Goes to the coordinator, and from there to the request's other ranks.
struct Extend {
  std::string request;
  Duration duration{};
};

/// The node is giving up this link, not dying: its claims are withdrawn and nothing fails.
struct Leave {};

/// Proposes a sender to a receiver.
struct Pair {
  ClaimId claim{};
  ClaimRef sender;
  std::string address;
};

/// No rank of the receiving instance will read from this sender.
struct Unneeded {
  ClaimId claim{};
  std::vector<Want> wants;
};

struct Fail {
  ClaimId claim{};
  Failure failure;
  /// Set when the cause is that the coordinator lost this node.
  std::optional<NodeId> lost;
};

/// From `kvferry status`, which is answered with a Status.
struct Query {
  std::optional<std::string> request;
};

// ---- Between a sender and a receiver ----

/// Between the two ends of one channel, and opaque to all else. The first one opens the channel.
struct Signal {
  uint8_t channel = 0;
  std::string bytes;
};

/// The receiver has opened the channels that it will use. Both ends are now peers.
struct Established {
  Paths paths;
};

/// The two claims that a message is about.
struct Route {
  ClaimRef from;
  ClaimRef to;
};

/// The receiver accepts a pairing.
struct Bind {
  Route route;
  std::vector<Want> wants;
  /// The sender compares it with its own, so that a wrong pairing moves no byte.
  std::string request;
};

/// The sender accepts too, and gives its payload if it has one. Sent once that is known.
struct Accept {
  Route route;
  Payload payload;
};

/// These tokens of these pieces can be granted, but for the `absent` ones, which the sender lacks.
struct Ready {
  Route route;
  RangeSet pieces;
  Range tokens;
  RangeSet absent;
  /// Where the tokens lie in the sender's pool, if the receiver is to read it directly.
  std::vector<int32_t> slots;
};

/// No Ready will follow the `ready_count` that were sent.
struct Seal {
  Route route;
  int64_t ready_count = 0;
};

/// A credit: the receiver has set a staging slot aside for this region.
struct Grant {
  Route route;
  ChunkId chunk{};
  Region region;
};

/// The chunk is in the receiver's pages.
struct Landed {
  Route route;
  ChunkId chunk{};
};

/// The sender still holds its pages, so it held them when the chunk was read.
struct Confirm {
  Route route;
  ChunkId chunk{};
};

/// The receiver needs nothing more from this sender.
struct Release {
  Route route;
  /// What it read straight from the sender's pool, for the sender's report.
  int64_t direct_bytes = 0;
};

struct Abort {
  Route route;
  Failure failure;
};

using Message = std::variant<Heartbeat, Hello, Refusal, Claim, Hold, Outcome, Cancel, Extend, Leave,
                             Pair, Unneeded, Fail, Query, Status, Signal, Established, Bind, Accept,
                             Ready, Seal, Grant, Landed, Confirm, Release, Abort>;

/// The route of a message between peers; null for any other.
inline const Route* route_of(const Message& message) {
  return std::visit(
      [](const auto& body) -> const Route* {
        if constexpr (requires { body.route; }) {
          return &body.route;
        } else {
          return nullptr;
        }
      },
      message);
}

}  // namespace kvferry::core
