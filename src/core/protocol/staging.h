#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "core/protocol/lane.h"
#include "core/types.h"

namespace kvferry::core {

/// Room for one chunk. In the direct lane there is no memory behind it, only the right to launch.
struct StagingSlot {
  Lane lane{};
  int32_t index = 0;
};

/// Shares a node's staging slots among its peers.
///
/// A peer gets another slot only while it holds fewer than are free. Alone it can have half, and
/// each peer that stalls takes at most half of what the earlier ones left.
class StagingSlots {
 public:
  /// The most that one peer holds in one lane: enough to keep gather, wire and scatter busy.
  static constexpr int32_t kMaxPerPeer = 8;

  explicit StagingSlots(const ByLane<int32_t>& counts);

  std::optional<StagingSlot> take(Lane lane, NodeId peer);
  void give_back(StagingSlot slot, NodeId peer);

  /// What a peer can hold when it is alone.
  int32_t most_per_peer(Lane lane) const;
  int32_t in_use() const { return in_use_; }

 private:
  struct Kind {
    int32_t count = 0;
    std::vector<int32_t> free;  // a stack, so that the slots in use stay in the cache
    std::unordered_map<NodeId, int32_t> held;
  };

  ByLane<Kind> kinds_;
  int32_t in_use_ = 0;
};

}  // namespace kvferry::core
