#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/protocol/messages.h"
#include "core/protocol/staging.h"
#include "kvferry/transfer.h"

// What a node's state machine asks of whoever runs it. Actions are carried out in order.

namespace kvferry::core {

struct ChunkKey {
  NodeId peer{};
  ChunkId chunk{};

  friend auto operator<=>(const ChunkKey&, const ChunkKey&) = default;
};

/// The answer to a Copy.
struct Copied {
  /// What the chunk takes on the wire, which checksums and compression change.
  int64_t wire_bytes = 0;
  std::optional<Failure> failure = {};
};

namespace action {

struct ToCoordinator {
  Message message;
};

/// The coordinator has been silent for a lease: drop the link and make a new one.
struct Reconnect {};

struct ToPeer {
  NodeId peer{};
  Message message;
};

/// Answered by `on_peer_up` or `on_peer_down`.
struct Dial {
  NodeId peer{};
  std::string address;
};

/// Drop the link and the data channel. The node has already taken the peer as down. Chunks on their
/// way are still answered by `on_carried`.
struct HangUp {
  NodeId peer{};
  std::string reason;
};

/// A sender's gather or a receiver's scatter. Answered by `on_copied`.
struct Copy {
  ChunkKey key;
  ClaimId claim{};
  StagingSlot staging;
  /// All of one group. They lie in the staging slot one after another, `staged_bytes` each.
  std::vector<Piece> pieces;
  RangeSet tokens;
  /// One for each of them.
  std::vector<int32_t> slots;
  /// In the direct lane, where the same tokens lie in the sender's pool. The sender's word,
  /// unchecked.
  std::vector<int32_t> peer_slots;
};

/// A sender sends the slot's bytes; a receiver takes them into it. Answered by `on_carried`, after
/// which nothing but this node touches the slot. To a sender, `whole` means that the receiver has
/// read the slot or never will.
struct Carry {
  ChunkKey key;
  StagingSlot staging;
  /// What a sender sends, or what a receiver expects if the chunk comes plain.
  int64_t bytes = 0;
};

/// The receiver no longer wants a chunk: answer its Carry as soon as that is safe.
struct Withdraw {
  ChunkKey key;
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

/// The one end of a transfer. No Copy of it is running, and none will follow.
struct End {
  ClaimId claim{};
  std::optional<Failure> failure;
  Report report;
  Payload payload;
};

}  // namespace action

using Action = std::variant<action::ToCoordinator, action::Reconnect, action::ToPeer, action::Dial,
                            action::HangUp, action::Copy, action::Carry, action::Withdraw,
                            action::Reserved, action::LayersArrived, action::End>;

}  // namespace kvferry::core
