#include "core/protocol/peer.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/limits.h"
#include "base/text.h"
#include "core/protocol/mismatch.h"

namespace kvferry::core {

std::shared_ptr<const Peer> meet(const Hello& own, const Hello& theirs, Paths paths) {
  auto peer = std::make_shared<Peer>();
  peer->id = theirs.node;
  peer->shard = theirs.shard;
  peer->name = theirs.shard.name();
  peer->paths = std::move(paths);
  if (own.shard.role == theirs.shard.role) {
    peer->mismatch = {ErrorCode::kProtocol,
                      fmt::format("{} and {} are on the same side", own.shard.name(), peer->name)};
    return peer;
  }
  peer->mismatch = own.shard.role == Role::kSender ? find_mismatch(own.shard, theirs.shard)
                                                   : find_mismatch(theirs.shard, own.shard);
  if (peer->mismatch) return peer;

  int64_t max_row_bytes = kMaxChunkBytes;
  for (const Lane lane : kEveryLane) {
    if (peer->paths[lane].empty()) continue;
    peer->chunk_bytes[lane] = std::min(own.chunk_bytes[lane], theirs.chunk_bytes[lane]);
    max_row_bytes = std::min(max_row_bytes, peer->chunk_bytes[lane]);
  }
  for (const GroupShape& group : own.shard.groups) {
    const GroupShape* const other = theirs.shard.find(group.name);
    peer->lanes.push_back(
        choose_lane(peer->paths, group.on_gpu && other != nullptr && other->on_gpu));
  }
  peer->plan = make_plan(own.shard, theirs.shard, max_row_bytes);
  for (const Piece& piece : peer->plan.pieces) {
    const int64_t room = peer->chunk_bytes[peer->lanes[piece.group]];
    if (piece.row_bytes <= room) continue;
    peer->mismatch = {ErrorCode::kMismatch,
                      fmt::format("a head of part {} has {} bytes, but a chunk between {} and {} "
                                  "holds {}; give both more staging_bytes",
                                  quote(own.shard.groups[piece.group].parts[piece.part].name),
                                  piece.row_bytes, own.shard.name(), peer->name, room)};
    break;
  }
  return peer;
}

}  // namespace kvferry::core
