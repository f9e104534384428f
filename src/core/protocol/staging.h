#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "core/protocol/path.h"

namespace kvferry::core {

/// Room for one chunk. Without staging there is no memory behind it, only the right to launch.
struct BufferId {
  Staging staging{};
  int32_t index = 0;
};

/// Shares a node's buffers among its channels.
///
/// A channel gets another only while it holds fewer than are free, so alone it can have half. On a
/// deep path it can have all but the last.
class StagingBuffers {
 public:
  /// The most that one channel holds of one kind: enough to keep gather, wire and scatter busy.
  static constexpr int32_t kMaxPerChannel = 8;

  StagingBuffers(const ByStaging<int32_t>& counts, Role node);

  std::optional<BufferId> take(const Path& path, ChannelKey holder);
  void give_back(BufferId buffer, ChannelKey holder);

  /// What a channel can hold when it is alone.
  int32_t most_per_channel(Staging staging) const;
  int32_t in_use() const { return in_use_; }
  /// The kinds of which, since the last call, a channel that held none was refused one.
  ByStaging<bool> take_shortages() { return std::exchange(shortages_, {}); }

 private:
  struct Kind {
    int32_t count = 0;
    int32_t left_to_receive = 0;
    std::vector<int32_t> free;  // a stack, so that the buffers in use stay in the cache
    std::map<ChannelKey, int32_t> held;
  };

  ByStaging<Kind> kinds_;
  ByStaging<bool> shortages_{};
  int32_t in_use_ = 0;
};

}  // namespace kvferry::core
