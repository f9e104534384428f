#include "core/protocol/receive_pipeline.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/assert.h"
#include "base/text.h"
#include "core/protocol/turns.h"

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

void ReceivePipeline::reserve(ClaimId id, std::string request, Duration timeout,
                              std::vector<std::vector<int32_t>> slots) {
  Inflow& in = inflows_[id];
  const RangeSet own_layers = node_.hello.shard.layers();
  in.missing_bytes.resize(own_layers.bounds().end);
  std::vector<Want> wants;
  for (size_t index = 0; index < slots.size(); ++index) {
    const GroupShape& group = node_.hello.shard.groups[index];
    const RangeSet& wanted = in.wanted.emplace_back(RangeSet::of_present(slots[index]));
    const auto count = static_cast<int32_t>(slots[index].size());
    wants.push_back({group.name, count, wanted.empty() ? count : wanted.bounds().begin});

    for (const PartShape& part : group.parts) {
      const int64_t bytes =
          heads_of(node_.hello.shard.tp_rank, node_.hello.shard.tp_size, part.total_heads).size() *
          part.head_bytes * wanted.count();
      for (const Range layers : part.layers) {
        for (int32_t layer = layers.begin; layer < layers.end; ++layer) {
          in.missing_bytes[layer] += bytes;
        }
      }
    }
  }
  claims_.start({this, Role::kReceiver, id, std::move(request), std::move(slots), std::move(wants)},
                timeout);
  RangeSet unwanted;
  for (const Range layers : own_layers) {
    for (int32_t layer = layers.begin; layer < layers.end; ++layer) {
      if (in.missing_bytes[layer] == 0) unwanted.add({layer, layer + 1});
    }
  }
  if (!unwanted.empty()) node_.emit(action::LayersArrived{id, std::move(unwanted)});
}

void ReceivePipeline::on_writable(ClaimId id) {
  const ClaimState* const claim = claims_.live(id);
  if (claim == nullptr || std::exchange(inflows_.at(id).writable, true)) return;
  for (const Binding& binding : claim->bindings) {
    const Peer& peer = *binding.peer;
    if (!source_of(*claim, peer).ungranted.empty())
      turns_[peer.link].emplace_back(id, peer.hello.node);
  }
}

ReceivePipeline::Source& ReceivePipeline::source_of(const ClaimState& claim, const Peer& peer) {
  return inflows_.at(claim.id).sources.at(peer.link);
}

// ---- Binding ----

void ReceivePipeline::on_advice(ClaimState& claim, const Message& message) {
  const auto* const pair = std::get_if<Pair>(&message);
  if (pair == nullptr || claim.has_all_peers() || pair->sender.node == node_.hello.node ||
      claim.binding_to(pair->sender.node) != nullptr) {
    return;
  }
  pairings_[pair->sender.node].push_back(*pair);
  links_.dial(pair->sender.node, pair->address);
  approach(pair->sender.node);
}

void ReceivePipeline::approach(NodeId sender) {
  const PeerPtr peer = links_.peer(sender, Role::kReceiver);
  if (!peer || !pairings_.contains(sender)) return;
  if (!peer->mismatch) channels_.seek(peer);
  if (!peer->mismatch && channels_.paths_from(peer->link) == nullptr) return;
  const auto waiting = pairings_.extract(sender);
  if (waiting.empty()) return;
  for (const Pair& pair : waiting.mapped()) {
    if (ClaimState* const claim = claims_.live(pair.claim)) bind(*claim, peer, pair.sender.claim);
  }
}

void ReceivePipeline::on_unreachable(NodeId sender, const Failure& failure) {
  const auto waiting = pairings_.extract(sender);
  if (waiting.empty()) return;
  for (const Pair& pair : waiting.mapped()) {
    const ClaimState* const claim = claims_.live(pair.claim);
    if (claim == nullptr || claim->has_all_peers()) continue;
    claims_.fail(pair.claim,
                 {failure.code, fmt::format("{} cannot reach the sender at {}: {}", node_.name,
                                            printable(pair.address), failure.message)});
  }
}

void ReceivePipeline::bind(ClaimState& claim, const PeerPtr& peer, ClaimId theirs) {
  if (const std::optional<Failure> failure = claims_.obstacle(claim, *peer)) {
    if (failure->code != ErrorCode::kDuplicate) claims_.fail(claim.id, *failure);
    return;
  }
  const Binding& binding = claims_.bind(claim, peer, theirs);
  Inflow& in = inflows_.at(claim.id);
  Source& source = in.sources[peer->link];
  source.announced.resize(peer->plan.pieces.size());
  for (const Piece& piece : peer->plan.pieces) {
    source.unconfirmed_bytes += piece.row_bytes * in.wanted[piece.group].count();
  }
  source.ungranted_bytes = source.unconfirmed_bytes;
  source.has_slots = channels_.paths_from(peer->link)->find(Staging::kNone) != nullptr;
  claims_.send(claim, binding, Bind{{}, claim.wants, claim.request, source.has_slots});
}

// ---- What senders say ----

void ReceivePipeline::on_routed(ClaimState& claim, const PeerPtr& peer, const Route& route,
                                const Message& message) {
  Binding* const binding = claim.binding_to(route.from.node);
  std::visit(Overloaded{
                 [&](const Accept& accept) { on_accept(claim, *binding, accept); },
                 [&](const Ready& ready) { on_ready(claim, *binding, ready); },
                 [&](const Confirm& confirm) { on_confirm(claim, *binding, confirm); },
                 [&](const Seal& seal) {
                   source_of(claim, *peer).final_ready_count = seal.ready_count;
                   check_finished(claim, *binding);
                 },
                 [](const auto&) {},
             },
             message);
}

void ReceivePipeline::on_accept(ClaimState& claim, Binding& binding, const Accept& accept) {
  Inflow& in = inflows_.at(claim.id);
  in.sources.at(binding.peer->link).accepted = true;
  if (accept.payload) {
    const Shard& sender = binding.peer->hello.shard;
    const std::pair source(sender.layers().bounds().end, -sender.tp_rank);
    if (source > in.payload_source) {
      in.payload_source = source;
      claim.payload = accept.payload;
    }
  }
  release_if_whole(claim, binding);
}

void ReceivePipeline::on_ready(ClaimState& claim, Binding& binding, const Ready& ready) {
  const Peer& peer = *binding.peer;
  const std::vector<Piece>& pieces = peer.plan.pieces;
  const Range bounds = ready.pieces.bounds();
  if (bounds.empty() || bounds.end > std::ssize(pieces) || ready.tokens.empty() ||
      pieces[bounds.begin].group != pieces[bounds.end - 1].group) {
    return claims_.fail_protocol(claim, peer, "a range that is not in their plan");
  }

  Inflow& in = inflows_.at(claim.id);
  Source& source = in.sources.at(peer.link);
  int32_t repeated = 0;
  for (const Range range : ready.pieces) {
    for (int32_t piece = range.begin; piece < range.end; ++piece) {
      repeated += source.announced[piece].intersects(ready.tokens) ? 1 : 0;
    }
  }
  if (repeated == ready.pieces.count()) return;  // the same message again
  if (repeated > 0) return claims_.fail_protocol(claim, peer, "a range twice");

  const Piece& first = pieces[bounds.begin];
  const RangeSet tokens = in.wanted[first.group].within(ready.tokens);
  if (const RangeSet lacked = tokens.without(tokens.without(ready.absent)); !lacked.empty()) {
    return claims_.fail(claim.id, {ErrorCode::kMissing,
                                   fmt::format("{} wants {}, for which {} gave no slot", node_.name,
                                               name_tokens(lacked, first), peer.name)});
  }

  if (source.has_slots && peer.suits(Staging::kNone, first.group) && !tokens.empty()) {
    if (std::ssize(ready.slots) != ready.tokens.size()) {
      return claims_.fail_protocol(claim, peer, "a range without its slots");
    }
    keep_slots(source, first.group, ready);
  }

  const bool had_turn = !source.ungranted.empty();
  for (const Range range : ready.pieces) {
    for (int32_t piece = range.begin; piece < range.end; ++piece) {
      source.announced[piece].add(ready.tokens);
    }
    if (tokens.empty()) continue;
    Region region{range, tokens};
    if (source.ungranted.empty() || !source.ungranted.back().absorb(region, peer.plan)) {
      source.ungranted.emplace_back(std::move(region));
    }
  }
  if (in.writable && !had_turn && !source.ungranted.empty())
    turns_[peer.link].emplace_back(claim.id, peer.hello.node);
  ++source.ready_count;
  check_finished(claim, binding);
}

void ReceivePipeline::keep_slots(Source& source, int32_t group, const Ready& ready) {
  std::vector<int32_t>& slots = source.slots[group];
  if (std::ssize(slots) < ready.tokens.end) slots.resize(ready.tokens.end, -1);
  std::copy(ready.slots.begin(), ready.slots.end(), slots.begin() + ready.tokens.begin);
}

void ReceivePipeline::check_finished(ClaimState& claim, const Binding& binding) {
  const Source& source = source_of(claim, *binding.peer);
  if (source.final_ready_count != source.ready_count) return;
  if (const std::optional<std::string> gap = find_unannounced(claim, binding)) {
    claims_.fail(claim.id,
                 {ErrorCode::kMissing, fmt::format("{} finished without pushing {}, which {} wants",
                                                   binding.peer->name, *gap, node_.name)});
  }
}

// ---- A chunk's way: granted, carried, scattered, then confirmed ----

void ReceivePipeline::pump() {
  serve_in_turn(turns_, last_served_,
                [this](std::deque<Turn>& turns) { return grant_next(turns); });
}

bool ReceivePipeline::grant_next(std::deque<Turn>& turns) {
  const Turn turn = turns.front();
  ClaimState* const claim = claims_.live(turn.first);
  if (claim == nullptr) {
    turns.pop_front();
    return true;
  }
  const Binding& binding = *claim->binding_to(turn.second);
  const Peer& peer = *binding.peer;
  const PathChoice* const paths = channels_.paths_from(peer.link);
  if (paths == nullptr) return false;
  Source& source = source_of(*claim, peer);
  std::deque<ChunkCutter>& ungranted = source.ungranted;
  const auto& [channel, path, place] =
      paths->best(peer.plan.pieces[ungranted.front().next_piece()].group, source.has_slots);
  const ChunkKey key{{peer.link, Role::kReceiver, channel}, ChunkId{chunks_granted_ + 1}};
  const std::optional<BufferId> buffer = buffers_.take(path, key.channel);
  if (!buffer) return false;
  ++chunks_granted_;

  const int64_t room = peer.chunk_bytes[path.staging];
  Region region = cut_next(ungranted, peer.plan, room);
  KVFERRY_ASSERT(region.staged_bytes(peer.plan) <= room);
  // Claims take turns by the chunk. If they are few, one that has a channel's share of staging or
  // less to go keeps its turn: otherwise those that began together would end together, and the path
  // would stand idle while the next ones are paired.
  constexpr size_t kFewClaims = 4;
  const bool finishing = turns.size() <= kFewClaims &&
                         source.ungranted_bytes <= buffers_.most_per_channel(path.staging) * room;
  source.ungranted_bytes -= region.payload_bytes(peer.plan);
  if (!finishing || ungranted.empty()) {
    turns.pop_front();
    if (!ungranted.empty()) turns.push_back(turn);
  }

  Chunk& chunk = chunks_[key] = {claim->id, binding.peer, *buffer, std::move(region), path};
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

void ReceivePipeline::on_carried(ChunkKey key, const Carried& carried) {
  Chunk& chunk = chunks_.at(key);
  if (chunk.offers_pages && carried.whole && carried.in_pages) {
    return on_copied(key, {chunk.region.staged_bytes(chunk.peer->plan)});
  }
  if (chunk.offers_pages) claims_.finish_copy(chunk.claim, std::nullopt);
  // The check that lets bytes into pages: after an end, those may be someone else's.
  ClaimState* const claim = claims_.live(chunk.claim);
  const int64_t plain_bytes = chunk.region.staged_bytes(chunk.peer->plan);
  const bool plausible =
      carried.packed || (!chunk.peer->checksum && std::ssize(carried.bytes) == plain_bytes);
  if (claim != nullptr && carried.whole && plausible) return scatter(*claim, key, chunk, carried);

  Chunk unused = std::move(chunks_.extract(key).mapped());
  buffers_.give_back(unused.buffer, key.channel);
  if (carried.whole) channels_.consume(key);
  if (claim == nullptr) return;
  if (!carried.whole) return grant_again(std::move(unused));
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
  if (chunk.path.staging == Staging::kNone) {
    copy.peer_slots = select_slots(
        source_of(claim, *chunk.peer).slots.at(copy.pieces.front().group), copy.tokens);
  }
  node_.emit(std::move(copy));
}

void ReceivePipeline::on_copied(ChunkKey key, const Copied& copied) {
  Chunk chunk = std::move(chunks_.extract(key).mapped());
  buffers_.give_back(chunk.buffer, key.channel);
  if (chunk.path.staging != Staging::kNone) channels_.consume(key);
  ClaimState* const claim = claims_.finish_copy(chunk.claim, copied.failure);
  if (claim != nullptr) land(*claim, key.id, std::move(chunk), copied);
}

void ReceivePipeline::land(ClaimState& claim, ChunkId id, Chunk chunk, const Copied& copied) {
  const Binding& binding = *claim.binding_to(chunk.peer->hello.node);
  chunk.landed = {
      {}, id, chunk.path.name, chunk.region.payload_bytes(chunk.peer->plan), copied.wire_bytes};
  chunk.damage = copied.damage;
  claims_.send(claim, binding, chunk.landed);
  source_of(claim, *binding.peer).landed.emplace(id, std::move(chunk));
}

void ReceivePipeline::on_confirm(ClaimState& claim, Binding& binding, const Confirm& confirm) {
  Inflow& in = inflows_.at(claim.id);
  Source& source = source_of(claim, *binding.peer);
  const auto confirmed = source.landed.extract(confirm.chunk);
  if (confirmed.empty()) return;
  Chunk& chunk = confirmed.mapped();
  if (!confirm.intact) return grant_again(std::move(chunk));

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
  claim.count(chunk.landed);
  RangeSet arrived;
  for (const Piece& piece : pieces) {
    const int64_t bytes = piece.row_bytes * chunk.region.tokens.count();
    source.unconfirmed_bytes -= bytes;
    int64_t& missing = in.missing_bytes.at(piece.layer);
    missing -= bytes;
    if (missing == 0) arrived.add({piece.layer, piece.layer + 1});
  }
  KVFERRY_ASSERT(source.unconfirmed_bytes >= source.ungranted_bytes);
  if (!arrived.empty()) node_.emit(action::LayersArrived{claim.id, std::move(arrived)});
  release_if_whole(claim, binding);
}

/// The chunk's claim is live.
void ReceivePipeline::grant_again(Chunk chunk) {
  const Peer& peer = *chunk.peer;
  Source& source = inflows_.at(chunk.claim).sources.at(peer.link);
  if (source.ungranted.empty()) turns_[peer.link].emplace_back(chunk.claim, peer.hello.node);
  source.ungranted_bytes += chunk.region.payload_bytes(peer.plan);
  source.ungranted.emplace_front(std::move(chunk.region));
}

// ---- Ends ----

void ReceivePipeline::release_if_whole(ClaimState& claim, Binding& binding) {
  const Source& source = source_of(claim, *binding.peer);
  if (!source.accepted || source.unconfirmed_bytes > 0) return;
  claims_.send(claim, binding, Release{});
  claims_.settle(claim, binding);
}

void ReceivePipeline::stop(ClaimState& claim) {
  inflows_.erase(claim.id);
  if (!claim.failure) return;
  for (const auto& [key, chunk] : chunks_) {
    if (chunk.claim == claim.id && !chunk.scattering) channels_.abandon(key);
  }

  const ErrorCode code = claim.failure->code;
  if (claim.bindings.empty() || code == ErrorCode::kCancelled || code == ErrorCode::kMismatch)
    return;
  for (int32_t group = 0; group < std::ssize(claim.slots); ++group) {
    const std::vector<int32_t> pages = claims_.pages_of(group, claim.slots[group]);
    if (pages.empty()) continue;
    const bool several = claim.slots.size() > 1;
    claim.failure->message += fmt::format(
        "; invalid pages{}: {}",
        several ? " of " + quote(node_.hello.shard.groups[group].name) : "", format_runs(pages, 8));
  }
}

std::string ReceivePipeline::awaited(const ClaimState& claim) const {
  const auto waiting = std::find_if(claim.bindings.begin(), claim.bindings.end(),
                                    [](const Binding& binding) { return !binding.settled; });
  const std::string& sender = waiting->peer->name;
  if (const std::optional<std::string> gap = find_unannounced(claim, *waiting)) {
    return fmt::format("{} never pushed {}", sender, *gap);
  }
  const Inflow& in = inflows_.at(claim.id);
  const int64_t bytes = in.sources.at(waiting->peer->link).unconfirmed_bytes;
  if (bytes == 0) return sender + " never gave its payload";
  if (!in.writable) return "the work queued on the caller's stream had not finished";
  return fmt::format("{} bytes from {} were still on their way", bytes, sender);
}

std::optional<std::string> ReceivePipeline::find_unannounced(const ClaimState& claim,
                                                             const Binding& binding) const {
  const Inflow& in = inflows_.at(claim.id);
  const std::vector<RangeSet>& announced = in.sources.at(binding.peer->link).announced;
  for (size_t index = 0; index < announced.size(); ++index) {
    const Piece& piece = binding.peer->plan.pieces[index];
    const RangeSet& wanted = in.wanted[piece.group];
    if (announced[index].contains(wanted.bounds())) continue;
    const RangeSet gap = wanted.without(announced[index]);
    if (!gap.empty()) return name_tokens(gap, piece);
  }
  return std::nullopt;
}

std::string ReceivePipeline::name_tokens(const RangeSet& tokens, const Piece& piece) const {
  const bool several = node_.hello.shard.groups.size() > 1;
  return fmt::format(
      "tokens {} of layer {}{}", tokens.to_string(), piece.layer,
      several ? " in group " + quote(node_.hello.shard.groups[piece.group].name) : "");
}

}  // namespace kvferry::core
