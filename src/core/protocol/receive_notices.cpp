// What senders say that they have, and whether that is all that a receiver wants.

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "core/protocol/mismatch.h"
#include "core/protocol/receive_pipeline.h"

namespace kvferry::core {

void ReceivePipeline::on_routed(ClaimState& claim, const PeerPtr& /*peer*/, const Route& route,
                                const Message& message) {
  Binding* const binding = claim.binding_to(route.from.node);
  std::visit(Overloaded{
                 [&](const Accept& accept) { on_accept(claim, *binding, accept); },
                 [&](const Ready& ready) { on_ready(claim, *binding, ready); },
                 [&](const Seal& seal) { on_seal(claim, *binding, seal); },
                 [&](const Confirm& confirm) { on_confirm(claim, *binding, confirm); },
                 [](const auto&) {},
             },
             message);
}

void ReceivePipeline::on_accept(ClaimState& claim, Binding& binding, const Accept& accept) {
  Inflow& in = inflows_.at(claim.id);
  source_of(claim, *binding.peer).accepted = true;
  if (accept.payload) {
    const Shard& sender = binding.peer->hello.shard;
    const std::array source{sender.layers().bounds().end, -sender.tp_rank, -sender.cp_rank};
    if (source > in.payload_source) {
      in.payload_source = source;
      claim.payload = accept.payload;
    }
  }
  if (const auto failure = take_counts(claim, *binding.peer, accept.counts, false))
    return claims_.fail(claim.id, *failure);
  release_all_whole(claim);
}

void ReceivePipeline::on_seal(ClaimState& claim, Binding& binding, const Seal& seal) {
  source_of(claim, *binding.peer).final_ready_count = seal.ready_count;
  std::optional<Failure> failure = take_counts(claim, *binding.peer, seal.counts, true);
  if (!failure) failure = find_lack(claim, *binding.peer);
  failure ? claims_.fail(claim.id, *failure) : release_all_whole(claim);
}

void ReceivePipeline::on_ready(ClaimState& claim, Binding& binding, const Ready& ready) {
  const Peer& peer = *binding.peer;
  const std::vector<Piece>& pieces = peer.plan.pieces;
  const Range bounds = ready.pieces.bounds();
  if (bounds.empty() || bounds.end > std::ssize(pieces) || ready.tokens.empty() ||
      pieces[bounds.begin].group != pieces[bounds.end - 1].group) {
    return claims_.fail_protocol(claim, peer, "a range that is not in their plan");
  }

  Source& source = source_of(claim, peer);
  int32_t repeated = 0;
  for (const Range range : ready.pieces) {
    for (int32_t piece = range.begin; piece < range.end; ++piece) {
      repeated += source.announced[piece].intersects(ready.tokens) ? 1 : 0;
    }
  }
  if (repeated == ready.pieces.count()) return;  // the same message again
  if (repeated > 0) return claims_.fail_protocol(claim, peer, "a range twice");

  const int32_t index = pieces[bounds.begin].group;
  SourceGroup& group = source.groups[index];
  const RangeSet fresh = RangeSet(ready.tokens).without(group.seen);
  if (!fresh.empty()) {
    TokenSet more = (inflows_.at(claim.id).wanted[index] & TokenSet(fresh)).without(ready.absent);
    for (const Source* const mate : team_of(claim, peer))
      more = more.without(mate->groups[index].owed);
    group.owed = group.owed | more;
    group.seen.add(ready.tokens);
  }
  const TokenSet tokens = group.owed.within(ready.tokens);
  if (source.has_slots && peer.suits(Staging::kNone, index) && !tokens.empty()) {
    if (ready.slots.size() != ready.tokens.size())
      return claims_.fail_protocol(claim, peer, "a range without its slots");
    group.slots.add(ready.tokens.begin, ready.slots);
  }

  for (const Range range : ready.pieces) {
    for (int32_t piece = range.begin; piece < range.end; ++piece)
      source.announced[piece].add(ready.tokens);
  }
  for (const Range range : tokens.empty() ? RangeSet() : ready.pieces.without(source.needless)) {
    Region region{range, tokens};
    const int64_t bytes = region.payload_bytes(peer.plan);
    source.ungranted_bytes += bytes;
    source.unconfirmed_bytes += bytes;
    if (source.ungranted.empty() || !source.ungranted.back().absorb(region, peer.plan)) {
      source.ungranted.emplace_back(std::move(region));
    }
  }
  ++source.ready_count;
  if (source.lacks_only(0)) claims_.send(claim, binding, Landed{.drained = source.ready_count});
  claims_.set_moving(claim, binding,
                     source.unconfirmed_bytes > 0 && inflows_.at(claim.id).writable);
  queue_up(claim, peer);
  const std::optional<Failure> lack =
      fresh.empty() && !source.sealed() ? std::nullopt : find_lack(claim, peer);
  if (lack) return claims_.fail(claim.id, *lack);
  peer.hello.shard.cp_size > 1 ? release_all_whole(claim) : release_if_whole(claim, binding);
}

// ---- A stream that ends early ----

void ReceivePipeline::add_heads(std::vector<int64_t>& heads, int32_t group, int64_t tokens) const {
  const Shard& own = node_.hello.shard;
  for (const PartShape& part : own.groups[group].parts) {
    const int64_t count = heads_of(own.tp_rank, own.tp_size, part.total_heads).size() * tokens;
    for (const Range layers : part.layers) {
      for (int32_t layer = layers.begin; layer < layers.end; ++layer) heads[layer] += count;
    }
  }
}

std::optional<Failure> ReceivePipeline::take_counts(ClaimState& claim, const Peer& peer,
                                                    const std::vector<Want>& counts,
                                                    bool last_word) {
  Inflow& in = inflows_.at(claim.id);
  for (int32_t group = 0; group < std::ssize(claim.wants); ++group) {
    const Want* const sent = find_want(counts, claim.wants[group].group);
    if (sent == nullptr) continue;
    const int32_t count = sent->num_tokens;
    if (auto mismatch =
            find_count_mismatch(peer.hello.shard, node_.hello.shard, claim.wants[group], count))
      return mismatch;

    int32_t& known = claim.num_tokens[group];
    const bool overrun = std::ranges::any_of(in.sources, [&](const auto& entry) {
      return entry.second.groups[group].owed.bounds().end > count;
    });
    if (overrun || (count < known && in.counted[group]) || (count > known && last_word)) {
      return Failure{ErrorCode::kMismatch,
                     fmt::format("{} ends at token {}, but another rank of its instance does not",
                                 peer.name, count)};
    }
    if (last_word) in.counted[group] = true;
    if (count >= known) continue;

    const TokenSet wanted = in.wanted[group].within({0, known = count});
    const std::vector<int64_t> before = in.missing;
    add_heads(in.missing, group, wanted.count() - in.wanted[group].count());
    in.wanted[group] = wanted;
    RangeSet arrived;
    for (int32_t layer = 0; layer < std::ssize(before); ++layer) {
      if (before[layer] > 0 && in.missing[layer] == 0) arrived.add({layer, layer + 1});
    }
    if (!arrived.empty()) node_.emit(action::LayersArrived{claim.id, std::move(arrived)});
  }
  return std::nullopt;
}

// ---- Whether that is all ----

/// The sources that have the same heads and layers as this one, which is among them.
std::vector<const ReceivePipeline::Source*> ReceivePipeline::team_of(const ClaimState& claim,
                                                                     const Peer& peer) {
  if (peer.hello.shard.cp_size == 1) return {&source_of(claim, peer)};
  std::vector<const Source*> team;
  for (const Binding& binding : claim.bindings) {
    if (share_planes(binding.peer->hello.shard, peer.hello.shard))
      team.push_back(&source_of(claim, *binding.peer));
  }
  return team;
}

/// Wanted tokens that this sender, and the others of its team, are now known not to give.
std::optional<Failure> ReceivePipeline::find_lack(const ClaimState& claim, const Peer& peer) {
  if (source_of(claim, peer).sealed()) {
    if (const std::optional<std::string> gap = find_unannounced(claim, peer)) {
      return Failure{ErrorCode::kMissing,
                     fmt::format("{} finished without pushing {}, which {} wants", peer.name, *gap,
                                 node_.name)};
    }
  }
  const std::vector<const Source*> team = team_of(claim, peer);
  if (std::ssize(team) < peer.hello.shard.cp_size) return std::nullopt;
  for (int32_t group = 0; group < std::ssize(claim.wants); ++group) {
    TokenSet lacked =
        team.front()->groups[group].in_plan ? inflows_.at(claim.id).wanted[group] : TokenSet();
    for (const Source* const mate : team) {
      lacked = lacked.without(mate->groups[group].owed);
      if (!mate->sealed() && !lacked.empty()) lacked = lacked & TokenSet(mate->groups[group].seen);
    }
    if (lacked.empty()) continue;
    const Piece& piece = *std::ranges::find(peer.plan.pieces, group, &Piece::group);
    return Failure{ErrorCode::kMissing,
                   fmt::format("{} wants {}, for which {} gave no slot{}", node_.name,
                               name_tokens(lacked, piece), peer.name,
                               team.size() > 1 ? ", nor any other cp_rank" : "")};
  }
  return std::nullopt;
}

std::optional<std::string> ReceivePipeline::find_unannounced(const ClaimState& claim,
                                                             const Peer& peer) const {
  const Inflow& in = inflows_.at(claim.id);
  const Source& source = in.sources.at(peer.link);
  // What such a rank has finished without naming is another's.
  const bool only_its_own = peer.hello.shard.cp_size > 1 && source.sealed();
  for (size_t index = 0; index < source.announced.size(); ++index) {
    const Piece& piece = peer.plan.pieces[index];
    const TokenSet& due = only_its_own ? source.groups[piece.group].owed : in.wanted[piece.group];
    if (source.announced[index].contains(due.bounds())) continue;
    TokenSet gap = due.without(TokenSet(source.announced[index]));
    for (const Binding& mate : claim.bindings) {
      if (mate.peer.get() != &peer && share_planes(mate.peer->hello.shard, peer.hello.shard))
        gap = gap.without(in.sources.at(mate.peer->link).groups[piece.group].owed);
    }
    if (!gap.empty()) return name_tokens(gap, piece);
  }
  return std::nullopt;
}

std::string ReceivePipeline::name_tokens(const TokenSet& tokens, const Piece& piece) const {
  const bool several = node_.hello.shard.groups.size() > 1;
  return fmt::format(
      "tokens {} of layer {}{}", tokens.to_string(), piece.layer,
      several ? " in group " + quote(node_.hello.shard.groups[piece.group].name) : "");
}

void ReceivePipeline::release_if_whole(ClaimState& claim, Binding& binding) {
  const Source& source = source_of(claim, *binding.peer);
  const Inflow& in = inflows_.at(claim.id);
  if (binding.settled || !source.accepted || source.unconfirmed_bytes > 0) return;
  // A rank may have all that it wants, and yet not know where the stream ends.
  for (size_t group = 0; group < claim.wants.size() && !source.sealed(); ++group) {
    if (claim.wants[group].spare_tokens > 0 && source.groups[group].in_plan && !in.counted[group] &&
        source.groups[group].seen.bounds().end < claim.num_tokens[group]) {
      return;
    }
  }
  if (find_unannounced(claim, *binding.peer)) return;
  const bool last =
      claim.has_all_peers() && std::ranges::count(claim.bindings, false, &Binding::settled) == 1;
  if (last && std::ranges::count(in.missing, 0) < std::ssize(in.missing))
    return claims_.fail_protocol(claim, *binding.peer, "what does not add up to the request");
  claims_.send(claim, binding, Release{});
  claims_.settle(claim, binding);
}

/// A count or a token that one sender has given may be all that the others were waiting for.
void ReceivePipeline::release_all_whole(ClaimState& claim) {
  const ClaimId id = claim.id;
  for (size_t index = 0; claims_.live(id) != nullptr && index < claim.bindings.size(); ++index)
    release_if_whole(claim, claim.bindings[index]);
}

std::string ReceivePipeline::awaited(const ClaimState& claim) const {
  const Peer& sender = *std::ranges::find(claim.bindings, false, &Binding::settled)->peer;
  const Inflow& in = inflows_.at(claim.id);
  const Source& source = in.sources.at(sender.link);
  if (claim.standing && !source.accepted) return sender.name + " was still serving other takers";
  if (const std::optional<std::string> gap = find_unannounced(claim, sender)) {
    return fmt::format("{} never pushed {}", sender.name, *gap);
  }
  if (source.unconfirmed_bytes == 0)
    return sender.name + (source.accepted ? " never finished" : " never gave its payload");
  if (!in.writable) return "the work queued on the caller's stream had not finished";
  return fmt::format("{} bytes from {} were still on their way", source.unconfirmed_bytes,
                     sender.name);
}

}  // namespace kvferry::core
