#include "core/protocol/receiver_machine.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "core/protocol/turns.h"

namespace kvferry::core {

void ReceiverMachine::reserve(ClaimId claim, std::string request, Duration timeout,
                              std::vector<std::vector<int32_t>> slots) {
  Inflow& in = inflows_[claim];
  const RangeSet own_layers = shard().layers();
  in.missing_bytes.resize(own_layers.bounds().end);
  std::vector<Want> wants;
  for (size_t index = 0; index < slots.size(); ++index) {
    const GroupShape& group = shard().groups[index];
    const RangeSet& wanted = in.wanted.emplace_back(RangeSet::of_present(slots[index]));
    const auto count = static_cast<int32_t>(slots[index].size());
    wants.push_back({group.name, count, wanted.empty() ? count : wanted.bounds().begin});

    for (const PartShape& part : group.parts) {
      const int64_t bytes = heads_of(shard().tp_rank, shard().tp_size, part.total_heads).size() *
                            part.head_bytes * wanted.count();
      for (const Range layers : part.layers) {
        for (int32_t layer = layers.begin; layer < layers.end; ++layer) {
          in.missing_bytes[layer] += bytes;
        }
      }
    }
  }
  start(claim, std::move(request), timeout, std::move(wants), std::move(slots));
  RangeSet unwanted;
  for (const Range layers : own_layers) {
    for (int32_t layer = layers.begin; layer < layers.end; ++layer) {
      if (in.missing_bytes[layer] == 0) unwanted.add({layer, layer + 1});
    }
  }
  if (!unwanted.empty()) emit(action::LayersArrived{claim, std::move(unwanted)});
}

void ReceiverMachine::on_writable(ClaimId claim) {
  if (live(claim) == nullptr) return;
  Inflow& in = inflows_.at(claim);
  if (std::exchange(in.writable, true)) return;
  for (const auto& [peer, source] : in.sources) {
    if (!source.ungranted.empty()) turns_[peer].push_back(claim);
  }
}

// ---- Binding ----

void ReceiverMachine::on_pair(ClaimState& flow, const Pair& pair) {
  if (flow.has_all_peers() || flow.binding_to(pair.sender.node) != nullptr) return;
  if (const auto peer = find_peer(pair.sender.node)) return bind(flow, peer, pair.sender.claim);
  std::vector<Pair>& waiting = dialling_[pair.sender.node];
  if (waiting.empty()) emit(action::Dial{pair.sender.node, pair.address});
  waiting.push_back(pair);
}

void ReceiverMachine::after_peer_up(const std::shared_ptr<const Peer>& peer) {
  const auto waiting = dialling_.extract(peer->id);
  if (waiting.empty()) return;
  for (const Pair& pair : waiting.mapped()) {
    if (ClaimState* const flow = live(pair.claim)) bind(*flow, peer, pair.sender.claim);
  }
}

void ReceiverMachine::after_peer_down(NodeId peer, const Failure& failure) {
  const auto waiting = dialling_.extract(peer);
  if (waiting.empty()) return;
  for (const Pair& pair : waiting.mapped()) {
    const ClaimState* const flow = live(pair.claim);
    if (flow == nullptr || flow->has_all_peers()) continue;
    fail(pair.claim, {failure.code, fmt::format("{} cannot reach the sender at {}: {}", name(),
                                                printable(pair.address), failure.message)});
  }
}

void ReceiverMachine::bind(ClaimState& flow, const std::shared_ptr<const Peer>& peer,
                           ClaimId theirs) {
  if (const std::optional<Failure> failure = obstacle(flow, *peer)) {
    if (failure->code != ErrorCode::kDuplicate) fail(flow.id, *failure);
    return;
  }
  const Binding& binding = tie(flow, peer, theirs);
  Inflow& in = inflows_.at(flow.id);
  Source& source = in.sources[peer->id];
  source.announced.resize(peer->plan.pieces.size());
  for (const Piece& piece : peer->plan.pieces) {
    source.unconfirmed_bytes += piece.row_bytes * in.wanted[piece.group].count();
  }
  source.ungranted_bytes = source.unconfirmed_bytes;
  send(peer->id, Bind{route_to(flow, binding), flow.wants, flow.request});
}

// ---- What senders say ----

void ReceiverMachine::on_routed(ClaimState& flow, const std::shared_ptr<const Peer>& peer,
                                const Route& route, const Message& message) {
  Binding* const binding = flow.binding_to(peer->id);
  if (binding == nullptr || binding->claim != route.from.claim || binding->settled) return;
  std::visit(Overloaded{
                 [&](const Accept& accept) { on_accept(flow, *binding, accept); },
                 [&](const Ready& ready) { on_ready(flow, *binding, ready); },
                 [&](const Confirm& confirm) { on_confirm(flow, *binding, confirm.chunk); },
                 [&](const Seal& seal) {
                   inflows_.at(flow.id).sources.at(peer->id).final_ready_count = seal.ready_count;
                   check_finished(flow, *binding);
                 },
                 [](const auto&) {},
             },
             message);
}

void ReceiverMachine::on_accept(ClaimState& flow, Binding& binding, const Accept& accept) {
  Inflow& in = inflows_.at(flow.id);
  in.sources.at(binding.peer->id).accepted = true;
  if (accept.payload) {
    const Shard& sender = binding.peer->shard;
    const std::pair source(sender.layers().bounds().end, -sender.tp_rank);
    if (source > in.payload_source) {
      in.payload_source = source;
      flow.payload = accept.payload;
    }
  }
  release_if_whole(flow, binding);
}

void ReceiverMachine::on_ready(ClaimState& flow, Binding& binding, const Ready& ready) {
  const Peer& peer = *binding.peer;
  const std::vector<Piece>& pieces = peer.plan.pieces;
  const Range bounds = ready.pieces.bounds();
  if (bounds.empty() || bounds.end > std::ssize(pieces) || ready.tokens.empty() ||
      pieces[bounds.begin].group != pieces[bounds.end - 1].group) {
    return fail_protocol(flow, peer, "a range that is not in their plan");
  }

  Inflow& in = inflows_.at(flow.id);
  Source& source = in.sources.at(peer.id);
  int32_t repeated = 0;
  for (const Range range : ready.pieces) {
    for (int32_t piece = range.begin; piece < range.end; ++piece) {
      repeated += source.announced[piece].intersects(ready.tokens) ? 1 : 0;
    }
  }
  if (repeated == ready.pieces.count()) return;  // the same message again
  if (repeated > 0) return fail_protocol(flow, peer, "a range twice");

  const Piece& first = pieces[bounds.begin];
  const RangeSet tokens = in.wanted[first.group].within(ready.tokens);
  if (const RangeSet lacked = tokens.without(tokens.without(ready.absent)); !lacked.empty()) {
    return fail(flow.id,
                {ErrorCode::kMissing, fmt::format("{} wants {}, for which {} gave no slot", name(),
                                                  name_tokens(lacked, first), peer.name)});
  }

  if (peer.lanes[first.group] == Lane::kDirect && !tokens.empty()) {
    if (std::ssize(ready.slots) != ready.tokens.size()) {
      return fail_protocol(flow, peer, "a range without its slots");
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
  if (in.writable && !had_turn && !source.ungranted.empty()) turns_[peer.id].push_back(flow.id);
  ++source.ready_count;
  check_finished(flow, binding);
}

void ReceiverMachine::keep_slots(Source& source, int32_t group, const Ready& ready) {
  std::vector<int32_t>& slots = source.slots[group];
  if (std::ssize(slots) < ready.tokens.end) slots.resize(ready.tokens.end, -1);
  std::copy(ready.slots.begin(), ready.slots.end(), slots.begin() + ready.tokens.begin);
}

void ReceiverMachine::check_finished(ClaimState& flow, const Binding& binding) {
  const Source& source = inflows_.at(flow.id).sources.at(binding.peer->id);
  if (source.final_ready_count != source.ready_count) return;
  if (const std::optional<std::string> gap = find_unannounced(flow, binding)) {
    fail(flow.id,
         {ErrorCode::kMissing, fmt::format("{} finished without pushing {}, which {} wants",
                                           binding.peer->name, *gap, name())});
  }
}

void ReceiverMachine::on_confirm(ClaimState& flow, Binding& binding, ChunkId id) {
  Inflow& in = inflows_.at(flow.id);
  Source& source = in.sources.at(binding.peer->id);
  const auto confirmed = source.landed.extract(id);
  if (confirmed.empty()) return;
  const Region& region = confirmed.mapped();
  RangeSet arrived;
  for (const Piece& piece : region.of(binding.peer->plan)) {
    const int64_t bytes = piece.row_bytes * region.tokens.count();
    source.unconfirmed_bytes -= bytes;
    int64_t& missing = in.missing_bytes.at(piece.layer);
    missing -= bytes;
    if (missing == 0) arrived.add({piece.layer, piece.layer + 1});
  }
  if (!arrived.empty()) emit(action::LayersArrived{flow.id, std::move(arrived)});
  release_if_whole(flow, binding);
}

void ReceiverMachine::release_if_whole(ClaimState& flow, Binding& binding) {
  const Source& source = inflows_.at(flow.id).sources.at(binding.peer->id);
  if (!source.accepted || source.unconfirmed_bytes > 0) return;
  send(binding.peer->id, Release{route_to(flow, binding), source.direct_bytes});
  settle(flow, binding);
}

// ---- Chunks ----

void ReceiverMachine::pump() {
  serve_in_turn(turns_, last_served_,
                [this](NodeId peer, std::deque<ClaimId>& turn) { return grant_next(peer, turn); });
}

bool ReceiverMachine::grant_next(NodeId id, std::deque<ClaimId>& turn) {
  ClaimState* const flow = live(turn.front());
  if (flow == nullptr) {
    turn.pop_front();
    return true;
  }
  const Binding& binding = *flow->binding_to(id);
  const Peer& peer = *binding.peer;
  Source& source = inflows_.at(flow->id).sources.at(id);
  std::deque<ChunkCutter>& ungranted = source.ungranted;
  const Lane lane = peer.lane_of(ungranted.front().next_piece());
  const std::optional<StagingSlot> slot = staging().take(lane, id);
  if (!slot) return false;

  const ChunkKey key{id, ChunkId{++chunks_granted_}};
  Chunk chunk{flow->id, *slot, ungranted.front().cut(peer.plan, peer.chunk_bytes[lane])};
  // Transfers take turns by the chunk. If they are few, one that has a peer's share of staging or
  // less to go keeps its turn: otherwise those that began together would end together, and the path
  // would stand idle while the next ones are paired.
  constexpr size_t kFewTransfers = 4;
  const bool finishing =
      turn.size() <= kFewTransfers &&
      source.ungranted_bytes <= staging().most_per_peer(lane) * peer.chunk_bytes[lane];
  const int64_t payload_bytes = chunk.region.payload_bytes(peer.plan);
  source.ungranted_bytes -= payload_bytes;
  if (lane == Lane::kDirect) {
    chunk.scattering = true;
    source.direct_bytes += payload_bytes;
    start_copy(*flow, key, *slot, peer.plan, chunk.region,
               source.slots.at(chunk.region.of(peer.plan).front().group));
  } else {
    emit(action::Carry{key, *slot, chunk.region.staged_bytes(peer.plan)});
    send(id, Grant{route_to(*flow, binding), key.chunk, chunk.region});
  }
  chunks_.emplace(key, std::move(chunk));

  if (ungranted.front().done()) ungranted.pop_front();
  if (finishing && !ungranted.empty()) return true;
  turn.pop_front();
  if (!ungranted.empty()) turn.push_back(flow->id);
  return true;
}

void ReceiverMachine::on_carried(ChunkKey key, bool whole) {
  Chunk& chunk = chunks_.at(key);
  const ClaimId claim = chunk.claim;
  note_carried(key, whole);
  // The check that lets bytes into pages: after an end, those may be someone else's.
  ClaimState* const flow = live(claim);
  if (flow != nullptr && whole) {
    chunk.scattering = true;
    return start_copy(*flow, key, chunk.staging, flow->binding_to(key.peer)->peer->plan,
                      chunk.region);
  }
  staging().give_back(chunk.staging, key.peer);
  chunks_.erase(key);
  if (flow != nullptr) {
    fail(claim, {ErrorCode::kTransport, fmt::format("{} could not receive from {}", name(),
                                                    flow->binding_to(key.peer)->peer->name)});
  }
}

void ReceiverMachine::on_copied(ChunkKey key, const Copied& copied) {
  Chunk chunk = std::move(chunks_.extract(key).mapped());
  staging().give_back(chunk.staging, key.peer);
  ClaimState* const flow = finish_copy(chunk.claim, copied.failure);
  if (flow == nullptr) return;
  const Binding& binding = *flow->binding_to(key.peer);
  count_chunk(*flow, *binding.peer, chunk.region, copied.wire_bytes);
  inflows_.at(flow->id).sources.at(key.peer).landed.emplace(key.chunk, std::move(chunk.region));
  send(key.peer, Landed{route_to(*flow, binding), key.chunk});
}

// ---- Ends ----

void ReceiverMachine::stop(ClaimState& flow) {
  inflows_.erase(flow.id);
  if (!flow.failure) return;

  for (const Binding& binding : flow.bindings) {
    const NodeId peer = binding.peer->id;
    for (auto it = chunks_.lower_bound({peer, {}}); it != chunks_.end() && it->first.peer == peer;
         ++it) {
      if (it->second.claim != flow.id || it->second.scattering) continue;
      emit(action::Withdraw{it->first});
      abandon(it->first);
    }
  }

  const ErrorCode code = flow.failure->code;
  if (flow.bindings.empty() || code == ErrorCode::kCancelled || code == ErrorCode::kMismatch)
    return;
  for (int32_t group = 0; group < std::ssize(flow.slots); ++group) {
    const std::vector<int32_t> pages = pages_of(group, flow.slots[group]);
    if (pages.empty()) continue;
    const bool several = flow.slots.size() > 1;
    flow.failure->message += fmt::format("; invalid pages{}: {}",
                                         several ? " of " + quote(shard().groups[group].name) : "",
                                         format_runs(pages, 8));
  }
}

std::string ReceiverMachine::awaited(const ClaimState& flow) const {
  const auto waiting = std::find_if(flow.bindings.begin(), flow.bindings.end(),
                                    [](const Binding& binding) { return !binding.settled; });
  const std::string& sender = waiting->peer->name;
  if (const std::optional<std::string> gap = find_unannounced(flow, *waiting)) {
    return fmt::format("{} never pushed {}", sender, *gap);
  }
  const Inflow& in = inflows_.at(flow.id);
  const int64_t bytes = in.sources.at(waiting->peer->id).unconfirmed_bytes;
  if (bytes == 0) return sender + " never gave its payload";
  if (!in.writable) return "the work queued on the caller's stream had not finished";
  return fmt::format("{} bytes from {} were still on their way", bytes, sender);
}

std::optional<std::string> ReceiverMachine::find_unannounced(const ClaimState& flow,
                                                             const Binding& binding) const {
  const Inflow& in = inflows_.at(flow.id);
  const std::vector<RangeSet>& announced = in.sources.at(binding.peer->id).announced;
  for (size_t index = 0; index < announced.size(); ++index) {
    const Piece& piece = binding.peer->plan.pieces[index];
    const RangeSet& wanted = in.wanted[piece.group];
    if (announced[index].contains(wanted.bounds())) continue;
    const RangeSet gap = wanted.without(announced[index]);
    if (!gap.empty()) return name_tokens(gap, piece);
  }
  return std::nullopt;
}

std::string ReceiverMachine::name_tokens(const RangeSet& tokens, const Piece& piece) const {
  const bool several = shard().groups.size() > 1;
  return fmt::format("tokens {} of layer {}{}", tokens.to_string(), piece.layer,
                     several ? " in group " + quote(shard().groups[piece.group].name) : "");
}

}  // namespace kvferry::core
