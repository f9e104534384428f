#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/protocol/messages.h"

namespace kvferry::core {

/// Another node as one half of this node knows it, for as long as one link to it lasts.
struct Peer {
  LinkId link{};
  /// This node's.
  Role role{};
  Hello hello;
  std::string name;
  /// Those that both have, in the receiver's order.
  std::vector<std::string> transports;
  /// 0 for staging that the two cannot use.
  ByStaging<int64_t> chunk_bytes{};
  bool checksum = false;
  /// If set, there is no plan.
  std::optional<Failure> mismatch;
  Plan plan;
  /// By this node's groups, whether both hold it on a GPU.
  std::vector<bool> between_gpus;

  bool suits(Staging staging, int32_t group) const {
    return chunk_bytes[staging] > 0 && (staging == Staging::kHost || between_gpus[group]);
  }
};

using PeerPtr = std::shared_ptr<const Peer>;

/// Compares two nodes and makes their plan.
PeerPtr meet(const Hello& own, Role role, const Hello& theirs, LinkId link);

}  // namespace kvferry::core
