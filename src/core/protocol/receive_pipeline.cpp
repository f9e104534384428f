// A chunk's way: granted, carried, scattered, then confirmed.

#include "core/protocol/receive_pipeline.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/assert.h"

namespace kvferry::core {
namespace {

Region cut_next(std::deque<ChunkCutter>& ungranted, const Plan& plan, int64_t chunk_bytes) {
  while (true) {
    Region region = ungranted.front().cut(plan, chunk_bytes);
    if (ungranted.front().done()) ungranted.pop_front();
    if (region.staged_bytes(plan) <= chunk_bytes) return region;
    ungranted.emplace_front(std::move(region));  // its cutter had begun for a path of larger chunks
  }
}

}  // namespace

ReceivePipeline::Source& ReceivePipeline::source_of(const ClaimState& claim, const Peer& peer) {
  return inflows_.at(claim.id).sources.at(peer.link);
}

void ReceivePipeline::on_writable(ClaimId id) {
  ClaimState* const claim = claims_.live(id);
  if (claim == nullptr) return;
  inflows_.at(id).writable = true;
  for (Binding& binding : claim->bindings) {
    claims_.set_moving(*claim, binding, source_of(*claim, *binding.peer).unconfirmed_bytes > 0);
    queue_up(*claim, *binding.peer);
  }
}

void ReceivePipeline::queue_up(const ClaimState& claim, const Peer& peer, bool was_served) {
  const Inflow& in = inflows_.at(claim.id);
  if (in.writable && !in.draining)
    turns_[peer.link].update(claim.id, in.sources.at(peer.link).ungranted_bytes, was_served);
}

void ReceivePipeline::pump() {
  serve_in_turn(turns_, last_served_,
                [this](LinkId link, const Turns& turns) { return grant_next(link, turns); });
}

bool ReceivePipeline::grant_next(LinkId link, const Turns& turns) {
  const PathChoice* const paths = channels_.paths_from(link);
  if (paths == nullptr) return false;
  const PathChoice::Choice* const by_host = paths->find(Staging::kHost);
  Window& window =
      windows_.try_emplace(link, by_host != nullptr ? by_host->path.round_trip : Duration())
          .first->second;
  ClaimState* const claim = claims_.live(window.is_open() ? turns.next() : turns.shortest());
  const Binding& binding = *claim->binding_to(links_.peer(link, Role::kReceiver)->hello.node);
  const Peer& peer = *binding.peer;
  Source& source = source_of(*claim, peer);
  const auto& [channel, path, place] =
      paths->best(peer.plan.pieces[source.ungranted.front().next_piece()].group, source.has_slots);
  const int64_t room = peer.chunk_bytes[path.staging];
  const auto in_chunks = [&](int64_t bytes) {
    return static_cast<double>(bytes) / static_cast<double>(room);
  };
  if (!window.is_open() && in_chunks(source.ungranted_bytes) > Window::kShort) return false;
  const ChunkKey key{{peer.link, Role::kReceiver, channel}, ChunkId{chunks_granted_ + 1}};
  const std::optional<BufferId> buffer = buffers_.take(path, key.channel);
  if (!buffer) return false;
  ++chunks_granted_;

  Region region = cut_next(source.ungranted, peer.plan, room);
  KVFERRY_ASSERT(region.staged_bytes(peer.plan) <= room);
  const int64_t bytes = region.payload_bytes(peer.plan);
  source.ungranted_bytes -= bytes;
  queue_up(*claim, peer, /*was_served=*/true);

  Chunk& chunk = chunks_[key] = {claim->id, claim->origin.round, binding.peer,
                                 *buffer,   std::move(region),   path};
  if (!path.local && path.staging != Staging::kNone)
    chunk.stamp = window.on_granted(node_.now, in_chunks(bytes));
  if (path.staging == Staging::kNone) {
    scatter(*claim, key, chunk, {});
  } else {
    action::Carry carry{key, *buffer, chunk.region.staged_bytes(peer.plan)};
    chunk.offers_pages = claims_.suits_pages(*claim, peer, chunk.region, path);
    if (chunk.offers_pages) {
      carry.pages = std::make_shared<action::Copy>(
          claims_.begin_copy(*claim, peer, key, *buffer, chunk.region, path));
    }
    channels_.carry(carry);
    claims_.send(*claim, binding, Grant{{}, key.id, chunk.region, channel, path.staging});
  }
  return true;
}

/// Null if the claim has stopped, or has left the chunk's sender.
ClaimState* ReceivePipeline::claim_of(const Chunk& chunk) {
  ClaimState* const claim = claims_.live(chunk.claim);
  return claim != nullptr && claim->origin.round == chunk.round ? claim : nullptr;
}

ClaimState* ReceivePipeline::finish_copy(const Chunk& chunk,
                                         const std::optional<Failure>& failure) {
  const ClaimState* const claim = claims_.finish_copy(chunk.claim, failure);
  if (claim != nullptr && claim->running_copies == 0 &&
      std::exchange(inflows_.at(claim->id).draining, false)) {
    for (const Binding& binding : claim->bindings) queue_up(*claim, *binding.peer);
  }
  return claim_of(chunk);
}

void ReceivePipeline::on_carried(ChunkKey key, const Carried& carried) {
  Chunk& chunk = chunks_.at(key);
  if (const auto window = windows_.find(key.channel.link); window != windows_.end() && chunk.stamp)
    window->second.on_arrived(node_.now, *chunk.stamp, carried.whole);
  if (chunk.offers_pages && carried.whole && carried.in_pages) {
    return on_copied(key, {chunk.region.staged_bytes(chunk.peer->plan)});
  }
  if (chunk.offers_pages) finish_copy(chunk, std::nullopt);
  // The check that lets bytes into pages: after an end, those may be someone else's.
  ClaimState* const claim = claim_of(chunk);
  const int64_t plain_bytes = chunk.region.staged_bytes(chunk.peer->plan);
  const bool plausible =
      carried.packed || (!chunk.peer->checksum && std::ssize(carried.bytes) == plain_bytes);
  if (claim != nullptr && carried.whole && plausible) return scatter(*claim, key, chunk, carried);

  Chunk unused = std::move(chunks_.extract(key).mapped());
  buffers_.give_back(unused.buffer, key.channel);
  if (carried.whole) channels_.consume(key);
  if (claim == nullptr) return;
  if (!carried.whole) return grant_again(*claim, std::move(unused));
  const Copied refused{.damage = unused.peer->checksum ? "came without its checksum"
                                                       : "has the wrong length"};
  land(*claim, key.id, std::move(unused), refused);
}

void ReceivePipeline::scatter(ClaimState& claim, ChunkKey key, Chunk& chunk,
                              const Carried& arrived) {
  KVFERRY_ASSERT(inflows_.at(claim.id).writable);
  chunk.scattering = true;
  action::Copy copy =
      claims_.begin_copy(claim, *chunk.peer, key, chunk.buffer, chunk.region, chunk.path);
  copy.arrived = arrived;
  const Source& source = source_of(claim, *chunk.peer);
  if (chunk.path.staging == Staging::kNone)
    copy.peer_slots = source.groups[copy.pieces.front().group].slots.select(copy.tokens);
  node_.emit(std::move(copy));
}

void ReceivePipeline::on_copied(ChunkKey key, const Copied& copied) {
  Chunk chunk = std::move(chunks_.extract(key).mapped());
  buffers_.give_back(chunk.buffer, key.channel);
  if (chunk.path.staging != Staging::kNone) channels_.consume(key);
  ClaimState* const claim = finish_copy(chunk, copied.failure);
  if (claim != nullptr) land(*claim, key.id, std::move(chunk), copied);
}

bool ReceivePipeline::Source::lacks_only(int64_t bytes) const {
  if (ungranted_bytes > 0) return false;
  for (const auto& [id, chunk] : landed) bytes += chunk.landed.payload_bytes;
  return bytes == unconfirmed_bytes;
}

void ReceivePipeline::land(ClaimState& claim, ChunkId id, Chunk chunk, const Copied& copied) {
  const Binding& binding = *claim.binding_to(chunk.peer->hello.node);
  chunk.landed = {
      {}, id, chunk.path.name, chunk.region.payload_bytes(chunk.peer->plan), copied.wire_bytes};
  chunk.damage = copied.damage;
  const Source& source = source_of(claim, *binding.peer);
  if (source.lacks_only(chunk.landed.payload_bytes)) chunk.landed.drained = source.ready_count;
  claims_.send(claim, binding, chunk.landed);
  source_of(claim, *binding.peer).landed.emplace(id, std::move(chunk));
}

void ReceivePipeline::on_confirm(ClaimState& claim, Binding& binding, const Confirm& confirm) {
  Inflow& in = inflows_.at(claim.id);
  Source& source = source_of(claim, *binding.peer);
  const auto confirmed = source.landed.extract(confirm.chunk);
  if (confirmed.empty()) return;
  Chunk& chunk = confirmed.mapped();
  if (!confirm.intact) return grant_again(claim, std::move(chunk));

  const std::span<const Piece> pieces = chunk.region.of(binding.peer->plan);
  if (!chunk.damage.empty()) {
    return claims_.fail(
        claim.id,
        {ErrorCode::kCorrupt,
         fmt::format("the chunk from {} to {} with tokens {} of layers {} {}", binding.peer->name,
                     node_.name, chunk.region.tokens.to_string(),
                     RangeSet({pieces.front().layer, pieces.back().layer + 1}).to_string(),
                     chunk.damage)});
  }
  RangeSet arrived;
  for (const Piece& piece : pieces) {
    source.unconfirmed_bytes -= piece.row_bytes * chunk.region.tokens.count();
    int64_t& missing = in.missing.at(piece.layer);
    missing -= int64_t{piece.heads.size()} * chunk.region.tokens.count();
    if (missing == 0) arrived.add({piece.layer, piece.layer + 1});
  }
  KVFERRY_ASSERT(source.unconfirmed_bytes >= source.ungranted_bytes);
  claims_.count(claim, binding, chunk.landed, source.unconfirmed_bytes > 0);
  if (!arrived.empty()) node_.emit(action::LayersArrived{claim.id, std::move(arrived)});
  release_if_whole(claim, binding);
}

void ReceivePipeline::grant_again(const ClaimState& claim, Chunk chunk) {
  Source& source = source_of(claim, *chunk.peer);
  source.ungranted_bytes += chunk.region.payload_bytes(chunk.peer->plan);
  source.ungranted.emplace_front(std::move(chunk.region));
  queue_up(claim, *chunk.peer);
}

}  // namespace kvferry::core
