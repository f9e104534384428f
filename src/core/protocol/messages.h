#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/limits.h"
#include "core/cache/blocks.h"
#include "core/cache/plan.h"
#include "core/cache/shard.h"
#include "core/protocol/path.h"
#include "core/protocol/payload.h"
#include "core/protocol/status.h"
#include "core/types.h"

// What travels on the control links. docs/protocol.md tells the story; wire.fbs is the encoding.
// Every message may be lost, repeated or overtaken without harm to anything but a deadline.

namespace kvferry::core {

inline constexpr uint32_t kVersion = 2;

/// What a receiver wants of one group, or with only a count, what a sender has.
struct Want {
  std::string group;
  int32_t num_tokens = 0;
  /// Tokens before the first that it wants.
  int32_t skip_tokens = 0;
  /// The stream may end so many tokens early.
  int32_t spare_tokens = 0;

  int32_t min_tokens() const { return num_tokens - spare_tokens; }
};

inline const Want* find_want(const std::vector<Want>& wants, const std::string& group) {
  const auto it = std::ranges::find(wants, group, &Want::group);
  return it == wants.end() ? nullptr : &*it;
}

/// Stands for a sender's claim that may not exist yet. The request's id then names it.
inline constexpr ClaimId kUnknownClaim{};

/// Of two nodes' settings, the later one here counts. The numbers are part of the wire format.
enum class Compression : uint8_t { kAuto, kOff, kOn };

// ---- On any link ----

/// A node's first message. Of one in another version, only the version is read.
struct Hello {
  uint32_t version = kVersion;
  NodeId node{};
  Shard shard;
  Duration lease{};
  /// Where a sender listens.
  std::string address;
  /// The most that one of its chunks holds; 0 for staging that it lacks.
  ByStaging<int64_t> chunk_bytes{};
  /// In the order in which it would try them. A single one is one that its user has named.
  std::vector<std::string> transports;
  bool checksum = false;
  Compression compression = Compression::kAuto;
  /// How many links it has dialled, which tells a new one from one that it has given up.
  uint64_t dials = 0;
  /// It asks that chunks be encrypted, on paths that can.
  bool encrypt = false;
};

struct Heartbeat {};

/// The last message on a link that the other end will not serve.
struct Refusal {
  Failure failure;
};

/// The tokens that this end has now, each as a digest that holds for this link and direction alone.
/// The link keeps it to itself.
struct Proof {
  std::vector<std::string> digests;
};

// ---- Between a node and the coordinator ----

/// Where a reservation is to be filled from.
struct Origin {
  /// The instance that its caller has named, or that a fetch is bound to. Empty is any.
  std::string instance = {};
  /// Counts the times that a fetch has changed its holder.
  uint32_t round = 0;
  /// The holders that have failed it.
  std::vector<std::string> shunned = {};
};

/// An offer, or a reservation with what it wants. A standing one is repeated when it changes.
struct Claim {
  ClaimId claim{};
  std::string request;
  std::vector<Want> wants;
  /// What is left until its deadline.
  Duration timeout = kMaxDuration;
  Role role{};
  /// It is a standing offer, or a fetch. Their ids are apart from those of hand-overs.
  bool standing = false;
  Origin origin = {};
};

/// More pages that a claim covers.
struct Hold {
  ClaimId claim{};
  PageList pages;
};

struct Outcome {
  ClaimId claim{};
  std::optional<Failure> failure;
  // From a receiver's report, for `kvferry status`.
  std::string peer = {};
  int64_t payload_bytes = 0;
  Duration waiting{};
  Duration moving{};
};

/// Fails a request in which the coordinator may know of no claim of this node's.
struct Cancel {
  std::string request;
  Failure failure;
  /// The side, or sides, for which the node speaks.
  Role role{};
};

/// Goes to the coordinator, and from there to the request's other ranks.
struct Extend {
  std::string request;
  Duration duration{};
};

/// The node is giving up this link, not dying: its claims are withdrawn and nothing fails. After a
/// Refusal between peers, it says that nothing of the other's is mapped any more.
struct Leave {};

/// The node starts no more transfers.
struct Drain {};

/// Proposes a sender to a receiver.
struct Pair {
  ClaimId claim{};
  ClaimRef sender;
  std::string address;
  /// In a later round than its own, a fetch leaves the holder that it has.
  uint32_t round = 0;
  /// The sender's, by which a fetch shuns one that it cannot reach.
  std::string instance = {};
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
  /// Only what concerns the nodes with this name, instance, identity or address.
  std::optional<std::string> node = {};
  /// Only requests that have failed, and pairs that have had one.
  bool failed = false;
};

/// From an election's leader, to one that led before.
struct Depose {
  std::string election;
  /// A later leader's is higher.
  int64_t term = 0;
};

// ---- Between a sender and a receiver ----

/// The receiver has opened its end of a channel, and asks for the sender's.
struct Open {
  ChannelId channel{};
  std::string transport;
};

/// Between the two ends of one channel, and opaque to all else.
struct Signal {
  ChannelId channel{};
  Role to{};
  std::string bytes;
};

/// Asks for a chunk of no content, which proves the channel's path with that staging.
struct Greet {
  ChannelId channel{};
  Staging staging{};
};

/// One end of a channel has closed: for a fault, or else because it was idle or stalled.
struct Shut {
  ChannelId channel{};
  Role to{};
  std::optional<std::string> fault;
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
  /// It means to read the sender's pool, and so needs the sender's slots.
  bool wants_slots = false;
  bool standing = false;
};

/// The sender accepts too, and gives its payload if it has one. Sent once that is known.
struct Accept {
  Route route;
  Payload payload;
  /// Of the groups whose length it knows.
  std::vector<Want> counts = {};
};

/// These tokens of these pieces can be granted, but for the `absent` ones, which the sender lacks.
struct Ready {
  Route route;
  RangeSet pieces;
  Range tokens;
  TokenSet absent;
  /// Where the tokens lie in the sender's pool, if the receiver is to read it directly.
  Blocks slots;
};

/// No Ready will follow the `ready_count` that were sent.
struct Seal {
  Route route;
  int64_t ready_count = 0;
  /// As in Accept, but final.
  std::vector<Want> counts = {};
};

/// A credit: the receiver has set a buffer aside for this region.
struct Grant {
  Route route;
  ChunkId chunk{};
  Region region;
  ChannelId channel{};
  Staging staging{};
};

/// The chunk is in the receiver's pages. Chunk 0 answers a Ready of which nothing was wanted.
struct Landed {
  Route route;
  ChunkId chunk{};
  // For the sender's report.
  std::string path = {};
  int64_t payload_bytes = 0;
  int64_t wire_bytes = 0;
  /// If all that was announced has now landed, how many Ready that was.
  int64_t drained = 0;
};

/// The sender still holds its pages, so it held them when the chunk was read.
struct Confirm {
  Route route;
  ChunkId chunk{};
  /// If not, it had taken the chunk's buffer back, and the region must be granted again.
  bool intact = true;
};

/// The receiver needs nothing more from this sender.
struct Release {
  Route route;
};

struct Abort {
  Route route;
  Failure failure;
  /// Only where the route leads to `kUnknownClaim`.
  std::string request = {};
};

using Message =
    std::variant<Heartbeat, Hello, Refusal, Claim, Hold, Outcome, Cancel, Extend, Leave, Pair,
                 Unneeded, Fail, Query, Status, Open, Signal, Greet, Shut, Bind, Accept, Ready,
                 Seal, Grant, Landed, Confirm, Release, Abort, Proof, Drain, Depose>;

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
