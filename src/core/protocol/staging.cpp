#include "core/protocol/staging.h"

#include <algorithm>

namespace kvferry::core {

StagingSlots::StagingSlots(const ByLane<int32_t>& counts) {
  for (size_t kind = 0; kind < counts.size(); ++kind) {
    kinds_.at(kind).count = counts.at(kind);
    for (int32_t index = counts.at(kind); index-- > 0;) kinds_.at(kind).free.push_back(index);
  }
}

int32_t StagingSlots::most_per_peer(Lane lane) const {
  return std::min((kinds_[lane].count + 1) / 2, kMaxPerPeer);
}

std::optional<StagingSlot> StagingSlots::take(Lane lane, NodeId peer) {
  Kind& kind = kinds_[lane];
  const auto it = kind.held.find(peer);
  const int32_t held = it == kind.held.end() ? 0 : it->second;
  if (held >= std::min(static_cast<int32_t>(kind.free.size()), kMaxPerPeer)) return std::nullopt;

  ++kind.held[peer];
  ++in_use_;
  const StagingSlot slot{lane, kind.free.back()};
  kind.free.pop_back();
  return slot;
}

void StagingSlots::give_back(StagingSlot slot, NodeId peer) {
  Kind& kind = kinds_[slot.lane];
  kind.free.push_back(slot.index);
  if (--kind.held.at(peer) == 0) kind.held.erase(peer);
  --in_use_;
}

}  // namespace kvferry::core
