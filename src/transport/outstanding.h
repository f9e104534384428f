#pragma once

#include <map>

#include "transport/channel.h"

namespace kvferry::transport {

/// Chunks that a channel has been given and has yet to answer.
class Outstanding {
 public:
  explicit Outstanding(Outbox& outbox) : outbox_(outbox) {}

  bool empty() const { return chunks_.empty(); }
  void add(const Chunk& chunk) { chunks_.emplace(chunk.id, chunk); }

  /// Takes a chunk out without answering it, if it is here.
  std::optional<Chunk> take(core::ChunkId id) {
    const auto node = chunks_.extract(id);
    return node.empty() ? std::nullopt : std::optional(node.mapped());
  }

  void answer(core::ChunkId id, bool whole) {
    if (const std::optional<Chunk> chunk = take(id))
      outbox_.carried.push_back(chunk->carried(whole));
  }

  void fail_all() {
    while (!empty()) answer(chunks_.begin()->first, false);
  }

 private:
  Outbox& outbox_;
  std::map<core::ChunkId, Chunk> chunks_;
};

}  // namespace kvferry::transport
