#include "core/protocol/sender_machine.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/limits.h"
#include "core/protocol/mismatch.h"
#include "core/protocol/turns.h"

namespace kvferry::core {
namespace {

/// Keeps a Ready within the message limit even if every other token is absent.
constexpr int32_t kTokensPerNotice = 1 << 18;

/// An honest receiver has a few grants outstanding; the rest is room for repeats.
constexpr size_t kMaxWaitingGrants = 1024;

const Want* find_want(const std::vector<Want>& wants, const std::string& group) {
  const auto it = std::find_if(wants.begin(), wants.end(),
                               [&](const Want& want) { return want.group == group; });
  return it == wants.end() ? nullptr : &*it;
}

}  // namespace

void SenderMachine::open(ClaimId claim, Opening opening) {
  Outflow& out = outflows_[claim];
  for (const std::optional<int32_t> count : opening.num_tokens)
    out.groups.push_back({count, {}, {}});
  out.payload = std::move(opening.payload);
  out.payload_later = opening.payload_later;
  start(claim, std::move(opening.request), opening.timeout, {},
        std::vector<std::vector<int32_t>>(out.groups.size()));
}

void SenderMachine::push(ClaimId claim, const Push& push) {
  ClaimState* const flow = live(claim);
  const Range tokens = push.tokens();
  if (flow == nullptr || tokens.empty()) return;
  Outflow& out = outflows_.at(claim);
  Group& group = out.groups[push.group];
  if (group.num_tokens && tokens.end > *group.num_tokens) {
    // The call refuses this where the count was given, so this one is a receiver's.
    return fail(claim, token_count_mismatch(shard(), flow->bindings.front().peer->shard,
                                            shard().groups[push.group].name, tokens.end,
                                            *group.num_tokens));
  }

  std::vector<int32_t>& slots = flow->slots[push.group];
  if (std::ssize(slots) < tokens.end) slots.resize(tokens.end, -1);
  const bool known = std::equal(push.slots.begin(), push.slots.end(), slots.begin() + tokens.begin);
  std::copy(push.slots.begin(), push.slots.end(), slots.begin() + tokens.begin);

  const RangeSet present = RangeSet::of_present(push.slots, tokens.begin);
  group.readable.resize(std::max<size_t>(group.readable.size(), push.layers.bounds().end));
  for (const Range layers : push.layers) {
    for (int32_t layer = layers.begin; layer < layers.end; ++layer) {
      for (const Range range : present) group.readable[layer].add(range);
    }
  }
  for (int32_t first = tokens.begin; first < tokens.end; first += kTokensPerNotice) {
    const Range window{first, std::min(first + kTokensPerNotice, tokens.end)};
    out.notices.push_back({push.group, push.layers, window, RangeSet(window).without(present)});
    for (const Binding& binding : flow->bindings) notify(*flow, binding, out.notices.back());
  }
  if (!known) report_pages(*flow, push.group, push.slots);
}

void SenderMachine::finish(ClaimId claim, Payload payload) {
  ClaimState* const flow = live(claim);
  if (flow == nullptr) return;
  Outflow& out = outflows_.at(claim);
  if (out.payload_later) out.payload = std::move(payload);
  out.finished = true;
  for (const Binding& binding : flow->bindings) {
    const Route route = route_to(*flow, binding);
    if (out.payload_later) send(binding.peer->id, Accept{route, out.payload});
    send(binding.peer->id, Seal{route, out.ready_counts[binding.peer->id]});
  }
  out.payload_later = false;
}

void SenderMachine::notify(const ClaimState& flow, const Binding& binding, const Notice& notice) {
  if (binding.settled) return;
  Ready ready{route_to(flow, binding), {}, notice.tokens, notice.absent, {}};
  const std::vector<Piece>& pieces = binding.peer->plan.pieces;
  const auto position = [&](int32_t layer) {
    const auto before = [&](const Piece& piece) {
      return std::pair(piece.group, piece.layer) < std::pair(notice.group, layer);
    };
    return static_cast<int32_t>(std::partition_point(pieces.begin(), pieces.end(), before) -
                                pieces.begin());
  };
  for (const Range layers : notice.layers) {
    ready.pieces.add({position(layers.begin), position(layers.end)});
  }
  if (ready.pieces.empty()) return;
  if (binding.peer->lanes[notice.group] == Lane::kDirect) {
    const auto slots = flow.slots[notice.group].begin();
    ready.slots.assign(slots + notice.tokens.begin, slots + notice.tokens.end);
  }
  ++outflows_.at(flow.id).ready_counts[binding.peer->id];
  send(binding.peer->id, std::move(ready));
}

void SenderMachine::on_routed(ClaimState& flow, const std::shared_ptr<const Peer>& peer,
                              const Route& route, const Message& message) {
  Binding* const binding = flow.binding_to(peer->id);
  const bool tied = binding != nullptr && binding->claim == route.from.claim;
  if (!tied) {
    if (const auto* const bind = std::get_if<Bind>(&message)) on_bind(flow, peer, *bind);
    return;
  }
  if (binding->settled) return;
  std::visit(Overloaded{
                 [&](const Grant& grant) { on_grant(flow, *peer, grant); },
                 [&](const Landed& landed) {
                   send(peer->id, Confirm{route_to(flow, *binding), landed.chunk});
                 },
                 [&](const Release& release) {
                   const int64_t bytes = release.direct_bytes;
                   if (bytes > 0) count_bytes(flow, peer->paths[Lane::kDirect], bytes, bytes);
                   settle(flow, *binding);
                 },
                 [](const auto&) {},
             },
             message);
}

void SenderMachine::on_bind(ClaimState& flow, const std::shared_ptr<const Peer>& peer,
                            const Bind& bind) {
  const Route back{bind.route.to, bind.route.from};
  if (bind.request != flow.request) {
    return send(peer->id,
                Abort{back,
                      {ErrorCode::kProtocol,
                       fmt::format("{} was paired with the offer of another request by {}",
                                   peer->name, name())}});
  }
  std::optional<Failure> failure = obstacle(flow, *peer);
  if (!failure) failure = adopt(flow, *peer, bind.wants);
  if (failure) {
    send(peer->id, Abort{back, *failure});
    if (failure->code != ErrorCode::kDuplicate) fail(flow.id, *failure);
    return;
  }

  const Binding& binding = tie(flow, peer, bind.route.from.claim);
  Outflow& out = outflows_.at(flow.id);
  const Route route = route_to(flow, binding);
  for (const Notice& notice : out.notices) notify(flow, binding, notice);
  if (!out.payload_later) send(peer->id, Accept{route, out.payload});
  if (out.finished) send(peer->id, Seal{route, out.ready_counts[peer->id]});
  if (flow.has_all_peers()) publish_skips(flow);
}

std::optional<Failure> SenderMachine::adopt(const ClaimState& flow, const Peer& peer,
                                            const std::vector<Want>& wants) {
  Outflow& out = outflows_.at(flow.id);
  for (size_t index = 0; index < out.groups.size(); ++index) {
    const std::string& name = shard().groups[index].name;
    const Want* const want = find_want(wants, name);
    if (want == nullptr) continue;
    Group& group = out.groups[index];
    const int64_t count = group.num_tokens.value_or(
        std::max<int64_t>(want->num_tokens, std::ssize(flow.slots[index])));
    if (count != want->num_tokens) {
      return token_count_mismatch(shard(), peer.shard, name, count, want->num_tokens);
    }
    group.num_tokens = want->num_tokens;
    group.skip_tokens = std::min(group.skip_tokens.value_or(kMaxTokens), want->skip_tokens);
  }
  return std::nullopt;
}

void SenderMachine::publish_skips(const ClaimState& flow) {
  action::Reserved reserved{flow.id, {}};
  const std::vector<Group>& groups = outflows_.at(flow.id).groups;
  for (size_t index = 0; index < groups.size(); ++index) {
    reserved.skip_tokens[shard().groups[index].name] = groups[index].skip_tokens.value_or(0);
  }
  emit(std::move(reserved));
}

void SenderMachine::on_unneeded(ClaimState& flow, const Unneeded& unneeded) {
  if (!flow.bindings.empty()) return;
  std::vector<Group>& groups = outflows_.at(flow.id).groups;
  for (size_t index = 0; index < groups.size(); ++index) {
    if (const Want* const want = find_want(unneeded.wants, shard().groups[index].name)) {
      groups[index].skip_tokens = want->skip_tokens;
    }
  }
  publish_skips(flow);
  complete(flow);
}

void SenderMachine::on_grant(ClaimState& flow, const Peer& peer, const Grant& grant) {
  if (!can_serve(flow, peer, grant)) {
    return fail_protocol(flow, peer, "a grant for something that was not offered");
  }
  std::deque<Grant>& waiting = grants_[peer.id];
  if (waiting.size() == kMaxWaitingGrants) return fail_protocol(flow, peer, "too many grants");
  waiting.push_back(grant);
}

bool SenderMachine::can_serve(const ClaimState& flow, const Peer& peer, const Grant& grant) const {
  const Region& region = grant.region;
  if (region.pieces.empty() || region.pieces.end > std::ssize(peer.plan.pieces) ||
      region.pieces.size() > kMaxChunkPieces || region.tokens.empty() ||
      region.tokens.count() > kMaxChunkTokens) {
    return false;
  }
  const Lane lane = peer.lane_of(region.pieces.begin);
  if (lane == Lane::kDirect || region.staged_bytes(peer.plan) > peer.chunk_bytes[lane])
    return false;
  const std::span<const Piece> pieces = region.of(peer.plan);
  const int32_t group = pieces.front().group;
  if (pieces.back().group != group) return false;

  const std::vector<RangeSet>& readable = outflows_.at(flow.id).groups[group].readable;
  return std::all_of(pieces.begin(), pieces.end(), [&](const Piece& piece) {
    return piece.layer < std::ssize(readable) &&
           std::all_of(region.tokens.begin(), region.tokens.end(),
                       [&](Range tokens) { return readable[piece.layer].contains(tokens); });
  });
}

void SenderMachine::pump() {
  serve_in_turn(grants_, last_served_, [this](NodeId peer, std::deque<Grant>& grants) {
    return start_next(peer, grants);
  });
}

bool SenderMachine::start_next(NodeId peer, std::deque<Grant>& grants) {
  Grant& grant = grants.front();
  const ChunkKey key{peer, grant.chunk};
  if (!chunks_.contains(key)) {
    ClaimState& flow = *live(grant.route.to.claim);
    const std::shared_ptr<const Peer>& receiver = flow.binding_to(peer)->peer;
    const auto slot = staging().take(receiver->lane_of(grant.region.pieces.begin), peer);
    if (!slot) return false;
    Chunk chunk{flow.id, receiver, *slot, std::move(grant.region)};
    start_copy(flow, key, *slot, chunk.peer->plan, chunk.region);
    chunks_.emplace(key, std::move(chunk));
  }
  grants.pop_front();
  return true;
}

void SenderMachine::on_copied(ChunkKey key, const Copied& copied) {
  Chunk& chunk = chunks_.at(key);
  ClaimState* const flow = finish_copy(chunk.claim, copied.failure);
  if (flow == nullptr || flow->binding_to(key.peer)->settled) {
    staging().give_back(chunk.staging, key.peer);
    chunks_.erase(key);
    return;
  }
  count_chunk(*flow, *chunk.peer, chunk.region, copied.wire_bytes);
  chunk.carrying = true;
  emit(action::Carry{key, chunk.staging, copied.wire_bytes});
}

void SenderMachine::on_carried(ChunkKey key, bool whole) {
  const Chunk chunk = std::move(chunks_.extract(key).mapped());
  note_carried(key, whole);
  staging().give_back(chunk.staging, key.peer);
  // The peer may yet read the slot, with other bytes in it by then: that must never be confirmed.
  ClaimState* const flow = live(chunk.claim);
  if (!whole && flow != nullptr && !flow->binding_to(key.peer)->settled) {
    fail(chunk.claim,
         {ErrorCode::kTransport, fmt::format("{} could not send to {}", name(), chunk.peer->name)});
  }
}

void SenderMachine::after_peer_down(NodeId peer, const Failure& /*failure*/) {
  grants_.erase(peer);
}

void SenderMachine::stop(ClaimState& flow) {
  for (const Binding& binding : flow.bindings) {
    const NodeId peer = binding.peer->id;
    for (auto it = chunks_.lower_bound({peer, {}}); it != chunks_.end() && it->first.peer == peer;
         ++it) {
      if (it->second.claim == flow.id && it->second.carrying) abandon(it->first);
    }
    const auto waiting = grants_.find(peer);
    if (waiting == grants_.end()) continue;
    std::erase_if(waiting->second,
                  [&](const Grant& grant) { return grant.route.to.claim == flow.id; });
  }
  outflows_.erase(flow.id);
}

std::string SenderMachine::awaited(const ClaimState& flow) const {
  const auto waiting = std::find_if(flow.bindings.begin(), flow.bindings.end(),
                                    [](const Binding& binding) { return !binding.settled; });
  const Outflow& out = outflows_.at(flow.id);
  const char* const hint = out.payload_later ? "; finish was never given the payload"
                           : out.finished    ? ""
                                             : "; some of it may not have been pushed";
  return fmt::format("{} had not received all that it wants{}", waiting->peer->name, hint);
}

}  // namespace kvferry::core
