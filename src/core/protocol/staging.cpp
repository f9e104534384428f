#include "core/protocol/staging.h"

#include <algorithm>

#include "base/assert.h"

namespace kvferry::core {

StagingBuffers::StagingBuffers(const ByStaging<int32_t>& counts, Role node) {
  for (const Staging staging : kEveryStaging) {
    Kind& kind = kinds_[staging];
    kind.count = kind.left_to_receive = counts[staging];
    for (int32_t index = kind.count; index-- > 0;) kind.free.push_back(index);
    // A receive waits for a buffer of its sender's, and a send for none. Two nodes that could
    // spend all of theirs on receiving would wait for each other.
    if (node == Role::kBoth && staging != Staging::kNone)
      kind.left_to_receive -= (kind.count + 3) / 4;
  }
}

int32_t StagingBuffers::most_per_channel(Staging staging) const {
  return std::min((kinds_[staging].count + 1) / 2, kMaxPerChannel);
}

std::optional<BufferId> StagingBuffers::take(const Path& path, ChannelKey holder) {
  const Staging staging = path.staging;
  Kind& kind = kinds_[staging];
  const auto it = kind.held.find(holder);
  const int32_t held = it == kind.held.end() ? 0 : it->second;
  const bool receives = holder.role == Role::kReceiver;
  auto available = static_cast<int32_t>(kind.free.size());
  if (receives && kind.left_to_receive == 0) available = 0;
  if (held >= std::min(available, kMaxPerChannel) && (!path.deep || available < 2)) {
    shortages_[staging] |= held == 0;
    return std::nullopt;
  }

  ++kind.held[holder];
  ++in_use_;
  kind.left_to_receive -= receives ? 1 : 0;
  const BufferId buffer{staging, kind.free.back()};
  kind.free.pop_back();
  return buffer;
}

void StagingBuffers::give_back(BufferId buffer, ChannelKey holder) {
  Kind& kind = kinds_[buffer.staging];
  KVFERRY_ASSERT(std::ranges::count(kind.free, buffer.index) == 0);
  kind.free.push_back(buffer.index);
  kind.left_to_receive += holder.role == Role::kReceiver ? 1 : 0;
  if (--kind.held.at(holder) == 0) kind.held.erase(holder);
  --in_use_;
}

}  // namespace kvferry::core
