#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "core/protocol/peer.h"
#include "core/protocol/staging.h"
#include "core/protocol/stopwatch.h"
#include "kvferry/transfer.h"

// What a node's state machine asks of whoever runs it. Actions are carried out in order.

namespace kvferry::core {

/// The answer to a Copy.
struct Copied {
  /// What the chunk takes on the wire, which checksums and compression change.
  int64_t wire_bytes = 0;
  std::optional<Failure> failure = {};
  /// What a scatter found wrong with the chunk, such as "failed its checksum".
  std::string_view damage = {};
  /// How long the host worked on it. 0 on a GPU.
  Seconds host_time{};
};

/// The answer to a Carry. From then on the channel leaves the buffer alone.
struct Carried {
  ChunkId id{};
  /// To a sender, it means that the receiver has read the buffer or never will.
  bool whole = false;
  /// On a receiver, what has arrived. It need not lie in the buffer that was offered.
  std::span<std::byte> bytes = {};
  bool packed = false;
  /// Keeps `bytes` mapped where they lie in the sender's memory.
  std::shared_ptr<const void> mapping = {};
  /// It has gone to the pages that were offered.
  bool in_pages = false;
};

namespace action {

struct ToCoordinator {
  Message message;
};

/// The coordinator has been silent for a lease: drop the link and make a new one.
struct Reconnect {};

/// The node is closing: drop the coordinator's link, and accept no other.
struct StopListening {};

/// Whatever comes of it goes to `Links`. Messages for it wait until it has connected.
struct Dial {
  LinkId link{};
  std::string address;
};

struct ToPeer {
  LinkId link{};
  Message message;
};

/// What was sent still goes out.
struct CloseLink {
  LinkId link{};
};

/// Whatever comes of it goes to `Channels`.
struct OpenChannel {
  ChannelKey key;
  std::string transport;
  PeerPtr peer;
};

struct ToChannel {
  ChannelKey key;
  std::string signal;
};

/// Answered by `on_closed`, once every Carry has been and nothing of the peer's is mapped.
struct CloseChannel {
  ChannelKey key;
};

/// A sender's gather or a receiver's scatter. Answered by `on_copied`.
struct Copy {
  ChunkKey key;
  ClaimId claim{};
  BufferId buffer;
  /// All of one group. They lie in the buffer one after another, `staged_bytes` each.
  std::vector<Piece> pieces;
  TokenSet tokens;
  /// One for each of them.
  Blocks slots;
  Path path;
  bool checksum = false;
  /// No two chunks of one receiver have the same.
  uint64_t nonce = 0;

  bool compress = false;
  Carried arrived = {};
  /// Without staging, where the same tokens lie in the sender's pool. The sender's word, unchecked.
  Blocks peer_slots = {};
};

/// The claim's end is decided: answer at once those of its copies that have not begun.
struct Recall {
  ClaimId claim{};
};

/// A sender sends the buffer's bytes; a receiver takes them into it. Answered by `on_carried`.
struct Carry {
  ChunkKey key;
  /// A greeting has the index `kGreetingBuffer`.
  BufferId buffer;
  /// What a sender sends, or what a receiver expects if the chunk comes plain.
  int64_t bytes = 0;
  /// It has a checksum or is compressed.
  bool packed = false;
  /// Stands for a gather, or for the scatter of a chunk that comes plain: the channel is to touch
  /// these pages itself, and the claim will not end before it has answered.
  std::shared_ptr<const Copy> pages = {};
};

/// A small buffer in each staging memory, whose bytes mean nothing. All greetings use it at once.
inline constexpr int32_t kGreetingBuffer = -1;
inline constexpr int64_t kGreetingBytes = 4096;

/// A chunk is no longer wanted. Answer its Carry now if it has pages, or has not begun to arrive.
struct Withdraw {
  ChunkKey key;
};

/// The receiver has no more use for the bytes of a whole chunk.
struct Consumed {
  ChunkKey key;
};

/// For the log.
struct Note {
  enum class Kind : uint8_t { kInfo, kWarning, kFallback };

  Kind kind{};
  std::string text;
};

/// All of a sender's receivers have reserved.
struct Reserved {
  ClaimId claim{};
  std::map<std::string, int64_t> skip_tokens;
};

struct LayersArrived {
  ClaimId claim{};
  RangeSet layers;
};

/// A pending transfer has met a peer, has begun or ceased to move, or has had a chunk land.
struct Progress {
  ClaimId claim{};
  /// Without its times.
  Report report;
  Stopwatch moving;
  /// The chunk, if that is the news. It was `report.peer`'s.
  std::string path = {};
  int64_t payload_bytes = 0;
  int64_t wire_bytes = 0;
};

/// The one end of a transfer. No Copy of it is running, and none will follow.
struct End {
  ClaimId claim{};
  std::optional<Failure> failure;
  Report report;
  Payload payload;
  /// On a receiver, by group: the length of what was sent.
  std::vector<int32_t> num_tokens = {};
};

}  // namespace action

using Action = std::variant<action::ToCoordinator, action::Reconnect, action::StopListening,
                            action::Dial, action::ToPeer, action::CloseLink, action::OpenChannel,
                            action::ToChannel, action::CloseChannel, action::Copy, action::Recall,
                            action::Carry, action::Withdraw, action::Consumed, action::Note,
                            action::Reserved, action::LayersArrived, action::Progress, action::End>;

}  // namespace kvferry::core
