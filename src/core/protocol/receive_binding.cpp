// A reservation's start and end, and how it finds its senders.

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "core/protocol/receive_pipeline.h"

namespace kvferry::core {

void ReceivePipeline::reserve(ClaimId id, Reservation reservation) {
  Inflow& in = inflows_[id];
  const RangeSet own_layers = node_.hello.shard.layers();
  in.missing.resize(own_layers.bounds().end);
  in.counted.resize(reservation.slots.size());
  reservation.min_tokens.resize(reservation.slots.size());
  ClaimState claim{this,
                   Role::kReceiver,
                   id,
                   std::move(reservation.request),
                   std::move(reservation.slots),
                   {},
                   reservation.standing,
                   {reservation.sender}};
  for (int32_t group = 0; group < std::ssize(claim.slots); ++group) {
    const TokenSet& wanted = in.wanted.emplace_back(claim.slots[group].present());
    const int32_t count = claim.num_tokens.emplace_back(claim.slots[group].size());
    claim.wants.push_back({node_.hello.shard.groups[group].name, count,
                           wanted.empty() ? count : wanted.bounds().begin,
                           count - reservation.min_tokens[group].value_or(count)});
    add_heads(in.missing, group, wanted.count());
  }
  claims_.start(std::move(claim), reservation.timeout);
  RangeSet unwanted;
  for (const Range layers : own_layers) {
    for (int32_t layer = layers.begin; layer < layers.end; ++layer) {
      if (in.missing[layer] == 0) unwanted.add({layer, layer + 1});
    }
  }
  if (!unwanted.empty()) node_.emit(action::LayersArrived{id, std::move(unwanted)});

  if (reservation.sender.empty()) return;
  for (const PeerPtr& peer : links_.senders_of(reservation.sender)) {
    if (peer->plan.pieces.empty() && !peer->mismatch) continue;
    pairings_[peer->hello.node].push_back(
        {id, {peer->hello.node, kUnknownClaim}, peer->hello.address});
    approach(peer->hello.node);
  }
}

void ReceivePipeline::on_advice(ClaimState& claim, const Message& message) {
  const auto* const pair = std::get_if<Pair>(&message);
  if (pair == nullptr || pair->sender.node == node_.hello.node) return;
  if (claim.standing) {
    if (pair->round < claim.origin.round || pair->sender.claim == kUnknownClaim) return;
    if (pair->round > claim.origin.round) start_round(claim, pair->round);
    if (claim.origin.instance.empty()) claim.origin.instance = pair->instance;
  }
  if (claim.has_all_peers() || claim.binding_to(pair->sender.node) != nullptr) return;
  if (claim.report.peer.empty()) claims_.name_peer(claim, pair->instance);
  pairings_[pair->sender.node].push_back(*pair);
  const PeerPtr peer = links_.peer(pair->sender.node, Role::kReceiver);
  if (pair->sender.claim != kUnknownClaim &&
      (!peer || channels_.paths_from(peer->link) == nullptr)) {
    claim.unreached.push_back(pair->sender.node);
    claims_.update_clock(claim);
  }
  if (!claim.standing && !peer) {
    claim.last_loss = {ErrorCode::kTimeout,
                       fmt::format("the sender at {} did not answer; it may be frozen, behind a "
                                   "firewall, or out of descriptors, which its log would say",
                                   printable(pair->address))};
  }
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
    ClaimState* const claim = claims_.live(pair.claim);
    if (claim != nullptr && claim->origin.round == pair.round)
      bind(*claim, peer, pair.sender.claim);
  }
}

void ReceivePipeline::on_unreachable(NodeId sender, const Failure& failure) {
  const auto waiting = pairings_.extract(sender);
  if (waiting.empty()) return;
  for (const Pair& pair : waiting.mapped()) {
    ClaimState* const claim = claims_.live(pair.claim);
    if (claim == nullptr || claim->has_all_peers() || claim->origin.round != pair.round) continue;
    const Failure cause{failure.code,
                        fmt::format("{} cannot reach the sender at {}: {}", node_.name,
                                    printable(pair.address), failure.message)};
    claim->standing ? shun(*claim, pair.instance, cause) : claims_.fail(pair.claim, cause);
  }
}

void ReceivePipeline::bind(ClaimState& claim, const PeerPtr& peer, ClaimId theirs) {
  if (std::erase(claim.unreached, peer->hello.node) > 0) claims_.update_clock(claim);
  if (!claim.origin.instance.empty() && claim.origin.instance != peer->hello.shard.instance) return;
  if (const std::optional<Failure> failure = claims_.obstacle(claim, *peer)) {
    if (failure->code == ErrorCode::kDuplicate) return;
    return claim.standing ? on_peer_failed(claim, *peer, *failure)
                          : claims_.fail(claim.id, *failure);
  }
  const Binding& binding = claims_.bind(claim, peer, theirs);
  Inflow& in = inflows_.at(claim.id);
  Source& source = in.sources[peer->link];
  source.groups.resize(in.wanted.size());
  source.announced.resize(peer->plan.pieces.size());
  for (int32_t index = 0; const Piece& piece : peer->plan.pieces) {
    source.groups[piece.group].in_plan = true;
    if (in.missing[piece.layer] == 0) source.needless.add({index, index + 1});
    ++index;
  }
  source.has_slots = channels_.paths_from(peer->link)->find(Staging::kNone) != nullptr;
  claims_.send(claim, binding,
               Bind{{}, claim.wants, claim.request, source.has_slots, claim.standing});
}

// ---- A fetch changes its holder ----

void ReceivePipeline::on_peer_failed(ClaimState& claim, const Peer& peer, const Failure& failure) {
  shun(claim, peer.hello.shard.instance, failure);
}

void ReceivePipeline::shun(ClaimState& claim, const std::string& holder, const Failure& failure) {
  if (claim.origin.shunned.size() == kMaxFailedHolders) return claims_.fail(claim.id, failure);
  claim.origin.shunned.push_back(holder);
  claim.last_loss = failure;
  start_round(claim, claim.origin.round + 1);
  claims_.announce(claim);
}

/// Holders may split their heads differently, so only whole layers are kept.
void ReceivePipeline::start_round(ClaimState& claim, uint32_t round) {
  drop_chunks(claim);
  while (!claim.bindings.empty())
    claims_.unbind(claim, claim.bindings.back().peer->hello.node, claims_.cancellation());
  claim.unreached.clear();
  claims_.update_clock(claim);
  claim.origin.round = round;
  claim.origin.instance.clear();
  claim.payload.reset();

  Inflow& in = inflows_.at(claim.id);
  in.sources.clear();
  in.payload_source = {-1};
  in.draining = claim.running_copies > 0;
  std::vector<int64_t> whole(in.missing.size());
  for (int32_t group = 0; group < std::ssize(in.wanted); ++group)
    add_heads(whole, group, in.wanted[group].count());
  for (size_t layer = 0; layer < whole.size(); ++layer) {
    if (in.missing[layer] > 0) in.missing[layer] = whole[layer];
  }
}

// ---- Ends ----

void ReceivePipeline::drop_chunks(const ClaimState& claim) {
  for (const Binding& binding : claim.bindings) {
    if (const auto turns = turns_.find(binding.peer->link); turns != turns_.end())
      turns->second.update(claim.id, 0);
  }
  for (const auto& [key, chunk] : chunks_) {
    if (chunk.claim == claim.id && chunk.round == claim.origin.round && !chunk.scattering)
      channels_.abandon(key);
  }
}

void ReceivePipeline::stop(ClaimState& claim) {
  inflows_.erase(claim.id);
  if (!claim.failure) return;
  drop_chunks(claim);

  const ErrorCode code = claim.failure->code;
  const bool untouched = claim.bindings.empty()
                             ? claim.origin.round == 0
                             : std::ranges::count(claim.bindings, kUnknownClaim, &Binding::claim) ==
                                   std::ssize(claim.bindings);
  if (untouched || code == ErrorCode::kCancelled || code == ErrorCode::kMismatch) return;
  for (int32_t group = 0; group < std::ssize(claim.slots); ++group) {
    const SlotTable& slots = claim.slots[group];
    const std::vector<int32_t> pages =
        slots.select(slots.present()).pages(static_cast<int32_t>(node_.page_sizes[group]));
    if (pages.empty()) continue;
    const bool several = claim.slots.size() > 1;
    claim.failure->message += fmt::format(
        "; invalid pages{}: {}",
        several ? " of " + quote(node_.hello.shard.groups[group].name) : "", format_runs(pages, 8));
  }
}

}  // namespace kvferry::core
