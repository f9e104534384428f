#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/protocol/messages.h"

namespace kvferry::core {

/// What is known of a peer for as long as one link to it lasts.
struct Peer {
  NodeId id{};
  Shard shard;
  std::string name;
  Paths paths;
  ByLane<int64_t> chunk_bytes{};
  /// If set, there is no plan.
  std::optional<Failure> mismatch;
  Plan plan;
  /// By this node's groups. Both ends work out the same.
  std::vector<Lane> lanes;

  Lane lane_of(int32_t piece) const { return lanes[plan.pieces[piece].group]; }
};

/// Compares two nodes and makes their plan.
std::shared_ptr<const Peer> meet(const Hello& own, const Hello& theirs, Paths paths);

}  // namespace kvferry::core
