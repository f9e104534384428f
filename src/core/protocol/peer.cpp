#include "core/protocol/peer.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/limits.h"
#include "base/text.h"
#include "core/protocol/mismatch.h"

namespace kvferry::core {
namespace {

std::string list_transports(const Hello& hello) {
  std::string text;
  for (const std::string& name : hello.transports)
    text += (text.empty() ? "" : " or ") + quote(name);
  return text;
}

/// Returns the least that a chunk between the two holds.
int64_t agree_on_staging(Peer& peer, const Hello& own) {
  const Hello& theirs = peer.hello;
  for (const GroupShape& group : own.shard.groups) {
    const GroupShape* const other = theirs.shard.find(group.name);
    peer.between_gpus.push_back(group.on_gpu && other != nullptr && other->on_gpu);
  }
  const bool joins_gpus = std::ranges::count(peer.between_gpus, true) > 0;
  // Reading a pool in place leaves no room for either.
  const bool packs = peer.checksum || own.compression == Compression::kOn ||
                     theirs.compression == Compression::kOn;

  int64_t least = kMaxChunkBytes;
  for (const Staging staging : kEveryStaging) {
    if ((staging != Staging::kHost && !joins_gpus) || (staging == Staging::kNone && packs))
      continue;
    peer.chunk_bytes[staging] = std::min(own.chunk_bytes[staging], theirs.chunk_bytes[staging]);
    if (peer.chunk_bytes[staging] > 0) least = std::min(least, peer.chunk_bytes[staging]);
  }
  return least;
}

std::optional<Failure> make_agreement(Peer& peer, const Hello& own) {
  const bool sends = peer.role == Role::kSender;
  const Hello& sender = sends ? own : peer.hello;
  const Hello& receiver = sends ? peer.hello : own;
  for (const std::string& name : receiver.transports) {
    if (std::ranges::count(sender.transports, name) > 0) peer.transports.push_back(name);
  }
  const int64_t room = agree_on_staging(peer, own);
  if (auto mismatch = find_mismatch(sender.shard, receiver.shard)) return mismatch;
  if (peer.transports.empty()) {
    return Failure{
        ErrorCode::kMismatch,
        fmt::format("transport differs: {} uses {}, {} uses {}; start both with the same",
                    sender.shard.name(), list_transports(sender), receiver.shard.name(),
                    list_transports(receiver))};
  }

  peer.plan = make_plan(own.shard, peer.role, peer.hello.shard, room);
  const auto large = std::ranges::find_if(
      peer.plan.pieces, [&](const Piece& piece) { return piece.row_bytes > room; });
  if (large == peer.plan.pieces.end()) return std::nullopt;
  return Failure{ErrorCode::kMismatch,
                 fmt::format("a head of part {} has {} bytes, but a chunk between {} and {} "
                             "holds {}; give both more staging_bytes",
                             quote(own.shard.groups[large->group].parts[large->part].name),
                             large->row_bytes, own.shard.name(), peer.name, room)};
}

}  // namespace

PeerPtr meet(const Hello& own, Role role, const Hello& theirs, LinkId link) {
  auto peer = std::make_shared<Peer>(Peer{link, role, theirs, theirs.shard.name()});
  peer->checksum = own.checksum || theirs.checksum;
  peer->mismatch = make_agreement(*peer, own);
  return peer;
}

}  // namespace kvferry::core
