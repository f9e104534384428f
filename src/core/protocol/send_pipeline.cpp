#include "core/protocol/send_pipeline.h"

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

/// The most that the codec is trusted with: on a core that it may share with the network stack, and
/// within the default share of a GPU.
constexpr double kHostCodecBytesPerS = 4e9;
constexpr double kGpuCodecBytesPerS = 40e9;

const Want* find_want(const std::vector<Want>& wants, const std::string& group) {
  const auto it = std::find_if(wants.begin(), wants.end(),
                               [&](const Want& want) { return want.group == group; });
  return it == wants.end() ? nullptr : &*it;
}

}  // namespace

void SendPipeline::open(ClaimId id, Opening opening) {
  Outflow& out = outflows_[id];
  for (const std::optional<int32_t> count : opening.num_tokens)
    out.groups.push_back({count, {}, {}});
  out.payload = std::move(opening.payload);
  out.payload_later = opening.payload_later;
  claims_.start({this, Role::kSender, id, std::move(opening.request),
                 std::vector<std::vector<int32_t>>(out.groups.size())},
                opening.timeout);
}

void SendPipeline::push(ClaimId id, const Push& push) {
  ClaimState* const claim = claims_.live(id);
  const Range tokens = push.tokens();
  if (claim == nullptr || tokens.empty()) return;
  Outflow& out = outflows_.at(id);
  Group& group = out.groups[push.group];
  if (group.num_tokens && tokens.end > *group.num_tokens) {
    // The call refuses this where the count was given, so this one is a receiver's.
    return claims_.fail(
        id, token_count_mismatch(node_.hello.shard, claim->bindings.front().peer->hello.shard,
                                 node_.hello.shard.groups[push.group].name, tokens.end,
                                 *group.num_tokens));
  }

  std::vector<int32_t>& slots = claim->slots[push.group];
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
    for (const Binding& binding : claim->bindings) notify(*claim, binding, out.notices.back());
  }
  if (!known) claims_.report_pages(*claim, push.group, push.slots);
}

void SendPipeline::finish(ClaimId id, Payload payload) {
  ClaimState* const claim = claims_.live(id);
  if (claim == nullptr) return;
  Outflow& out = outflows_.at(id);
  if (out.payload_later) out.payload = std::move(payload);
  out.finished = true;
  for (const Binding& binding : claim->bindings) {
    if (out.payload_later) claims_.send(*claim, binding, Accept{.payload = out.payload});
    claims_.send(*claim, binding,
                 Seal{.ready_count = out.targets.at(binding.peer->link).ready_count});
  }
  out.payload_later = false;
}

void SendPipeline::notify(const ClaimState& claim, const Binding& binding, const Notice& notice) {
  if (binding.settled) return;
  Ready ready{{}, {}, notice.tokens, notice.absent, {}};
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
  Target& target = outflows_.at(claim.id).targets.at(binding.peer->link);
  if (target.wants_slots && binding.peer->suits(Staging::kNone, notice.group)) {
    const auto slots = claim.slots[notice.group].begin();
    ready.slots.assign(slots + notice.tokens.begin, slots + notice.tokens.end);
  }
  ++target.ready_count;
  claims_.send(claim, binding, std::move(ready));
}

void SendPipeline::on_routed(ClaimState& claim, const PeerPtr& peer, const Route& route,
                             const Message& message) {
  if (const auto* const bind = std::get_if<Bind>(&message)) return on_bind(claim, peer, *bind);
  Binding& binding = *claim.binding_to(route.from.node);
  std::visit(Overloaded{
                 [&](const Grant& grant) { on_grant(claim, *peer, grant); },
                 [&](const Landed& landed) {
                   const bool intact =
                       !outflows_.at(claim.id).targets.at(peer->link).spoilt.contains(landed.chunk);
                   if (intact) claim.count(landed);
                   claims_.send(claim, binding, Confirm{.chunk = landed.chunk, .intact = intact});
                 },
                 [&](const Release&) { claims_.settle(claim, binding); },
                 [](const auto&) {},
             },
             message);
}

void SendPipeline::on_bind(ClaimState& claim, const PeerPtr& peer, const Bind& bind) {
  const Route back{bind.route.to, bind.route.from};
  if (bind.request != claim.request) {
    return links_.send(peer->link,
                       Abort{back,
                             {ErrorCode::kProtocol,
                              fmt::format("{} was paired with the offer of another request by {}",
                                          peer->name, node_.name)}});
  }
  std::optional<Failure> failure = claims_.obstacle(claim, *peer);
  if (!failure) failure = adopt(claim, *peer, bind.wants);
  if (failure) {
    links_.send(peer->link, Abort{back, *failure});
    if (failure->code != ErrorCode::kDuplicate) claims_.fail(claim.id, *failure);
    return;
  }

  const Binding& binding = claims_.bind(claim, peer, bind.route.from.claim);
  Outflow& out = outflows_.at(claim.id);
  const Target& target = out.targets[peer->link] = {bind.wants_slots};
  for (const Notice& notice : out.notices) notify(claim, binding, notice);
  if (!out.payload_later) claims_.send(claim, binding, Accept{.payload = out.payload});
  if (out.finished) claims_.send(claim, binding, Seal{.ready_count = target.ready_count});
  if (claim.has_all_peers()) publish_skips(claim);
}

std::optional<Failure> SendPipeline::adopt(const ClaimState& claim, const Peer& peer,
                                           const std::vector<Want>& wants) {
  Outflow& out = outflows_.at(claim.id);
  for (size_t index = 0; index < out.groups.size(); ++index) {
    const std::string& name = node_.hello.shard.groups[index].name;
    const Want* const want = find_want(wants, name);
    if (want == nullptr) continue;
    Group& group = out.groups[index];
    const int64_t count = group.num_tokens.value_or(
        std::max<int64_t>(want->num_tokens, std::ssize(claim.slots[index])));
    if (count != want->num_tokens) {
      return token_count_mismatch(node_.hello.shard, peer.hello.shard, name, count,
                                  want->num_tokens);
    }
    group.num_tokens = want->num_tokens;
    group.skip_tokens = std::min(group.skip_tokens.value_or(kMaxTokens), want->skip_tokens);
  }
  return std::nullopt;
}

void SendPipeline::publish_skips(const ClaimState& claim) {
  action::Reserved reserved{claim.id, {}};
  const std::vector<Group>& groups = outflows_.at(claim.id).groups;
  for (size_t index = 0; index < groups.size(); ++index) {
    reserved.skip_tokens[node_.hello.shard.groups[index].name] =
        groups[index].skip_tokens.value_or(0);
  }
  node_.emit(std::move(reserved));
}

void SendPipeline::on_advice(ClaimState& claim, const Message& message) {
  const auto* const unneeded = std::get_if<Unneeded>(&message);
  if (unneeded == nullptr || !claim.bindings.empty()) return;
  std::vector<Group>& groups = outflows_.at(claim.id).groups;
  for (size_t index = 0; index < groups.size(); ++index) {
    if (const Want* const want = find_want(unneeded->wants, node_.hello.shard.groups[index].name)) {
      groups[index].skip_tokens = want->skip_tokens;
    }
  }
  publish_skips(claim);
  claims_.complete(claim);
}

void SendPipeline::on_grant(ClaimState& claim, const Peer& peer, const Grant& grant) {
  if (!can_serve(claim, peer, grant)) {
    return claims_.fail_protocol(claim, peer, "a grant for something that was not offered");
  }
  std::deque<Grant>& waiting = grants_[peer.link];
  if (waiting.size() == kMaxWaitingGrants)
    return claims_.fail_protocol(claim, peer, "too many grants");
  waiting.push_back(grant);
}

bool SendPipeline::can_serve(const ClaimState& claim, const Peer& peer, const Grant& grant) const {
  const Region& region = grant.region;
  if (region.pieces.empty() || region.pieces.end > std::ssize(peer.plan.pieces) ||
      region.pieces.size() > kMaxChunkPieces || region.tokens.empty() ||
      region.tokens.count() > kMaxChunkTokens) {
    return false;
  }
  const std::span<const Piece> pieces = region.of(peer.plan);
  const int32_t group = pieces.front().group;
  if (pieces.back().group != group || grant.staging == Staging::kNone ||
      !peer.suits(grant.staging, group) ||
      region.staged_bytes(peer.plan) > peer.chunk_bytes[grant.staging] ||
      number(grant.chunk) > INT64_MAX) {
    return false;
  }

  const std::vector<RangeSet>& readable = outflows_.at(claim.id).groups[group].readable;
  return std::all_of(pieces.begin(), pieces.end(), [&](const Piece& piece) {
    return piece.layer < std::ssize(readable) &&
           std::all_of(region.tokens.begin(), region.tokens.end(),
                       [&](Range tokens) { return readable[piece.layer].contains(tokens); });
  });
}

// ---- A chunk's way: gathered, then carried ----

void SendPipeline::pump() {
  serve_in_turn(grants_, last_served_,
                [this](std::deque<Grant>& grants) { return gather_next(grants); });
}

bool SendPipeline::gather_next(std::deque<Grant>& grants) {
  const Grant& grant = grants.front();
  ClaimState& claim = *claims_.live(grant.route.to.claim);
  const Peer& peer = *claim.binding_to(grant.route.from.node)->peer;
  const ChunkKey key{{peer.link, Role::kSender, grant.channel}, grant.chunk};
  // The receiver hears that a channel has closed, and grants its chunks again.
  const Path* const path = channels_.find_path(key.channel, grant.staging);
  if (path != nullptr && !chunks_.contains(key)) {
    const std::optional<BufferId> buffer = buffers_.take(*path, key.channel);
    if (!buffer) return false;
    action::Copy copy = claims_.begin_copy(claim, peer, key, *buffer, grant.region, *path);
    copy.compress = should_compress(peer, *path, copy.pieces.front().group);
    chunks_.emplace(key, Chunk{claim.id, *buffer, grant.region.payload_bytes(peer.plan),
                               copy.compress, copy.compress || copy.checksum});
    if (!copy.compress && claims_.suits_pages(claim, peer, grant.region, *path)) {
      carry(key, grant.region.staged_bytes(peer.plan),
            std::make_shared<action::Copy>(std::move(copy)));
    } else {
      node_.emit(std::move(copy));
    }
  }
  grants.pop_front();
  return true;
}

bool SendPipeline::should_compress(const Peer& peer, const Path& path, int32_t group) {
  const Compression agreed = std::max(node_.hello.compression, peer.hello.compression);
  if (agreed != Compression::kAuto || path.local) return agreed == Compression::kOn;
  const double codec = peer.between_gpus[group] ? kGpuCodecBytesPerS : kHostCodecBytesPerS;
  return gauges_.try_emplace(peer.link, codec).first->second.should_compress();
}

void SendPipeline::on_copied(ChunkKey key, const Copied& copied) {
  Chunk& chunk = chunks_.at(key);
  if (claims_.finish_copy(chunk.claim, copied.failure) == nullptr ||
      channels_.find_path(key.channel, chunk.buffer.staging) == nullptr) {
    buffers_.give_back(chunk.buffer, key.channel);
    chunks_.erase(key);
    return;
  }
  if (const auto gauge = gauges_.find(key.channel.link);
      gauge != gauges_.end() && chunk.compressed) {
    gauge->second.on_compressed(chunk.payload_bytes, copied.host_time);
  }
  carry(key, copied.wire_bytes, nullptr);
}

void SendPipeline::carry(ChunkKey key, int64_t bytes, std::shared_ptr<const action::Copy> pages) {
  if (const auto gauge = gauges_.find(key.channel.link); gauge != gauges_.end())
    gauge->second.on_sending(node_.now);
  Chunk& chunk = chunks_.at(key);
  chunk.wire_bytes = bytes;
  chunk.from_pages = pages != nullptr;
  channels_.carry({key, chunk.buffer, bytes, chunk.packed, std::move(pages)});
}

void SendPipeline::on_carried(ChunkKey key, const Carried& carried) {
  const Chunk chunk = chunks_.extract(key).mapped();
  if (chunk.from_pages) claims_.finish_copy(chunk.claim, std::nullopt);
  buffers_.give_back(chunk.buffer, key.channel);
  if (const auto gauge = gauges_.find(key.channel.link); gauge != gauges_.end()) {
    gauge->second.on_sent(node_.now, carried.whole ? *chunk.wire_bytes : 0);
  }
  // The peer may yet read the buffer, with other bytes in it by then.
  if (!carried.whole && claims_.live(chunk.claim) != nullptr) {
    outflows_.at(chunk.claim).targets.at(key.channel.link).spoilt.insert(key.id);
  }
}

// ---- Ends ----

void SendPipeline::on_link_down(LinkId link) {
  grants_.erase(link);
  gauges_.erase(link);
}

void SendPipeline::stop(ClaimState& claim) {
  for (const auto& [key, chunk] : chunks_) {
    if (chunk.claim == claim.id && chunk.wire_bytes) channels_.abandon(key);
  }
  for (const Binding& binding : claim.bindings) {
    const auto waiting = grants_.find(binding.peer->link);
    if (waiting == grants_.end()) continue;
    std::erase_if(waiting->second,
                  [&](const Grant& grant) { return grant.route.to.claim == claim.id; });
  }
  outflows_.erase(claim.id);
}

std::string SendPipeline::awaited(const ClaimState& claim) const {
  const auto waiting = std::find_if(claim.bindings.begin(), claim.bindings.end(),
                                    [](const Binding& binding) { return !binding.settled; });
  const Outflow& out = outflows_.at(claim.id);
  const char* const hint = out.payload_later ? "; finish was never given the payload"
                           : out.finished    ? ""
                                             : "; some of it may not have been pushed";
  return fmt::format("{} had not received all that it wants{}", waiting->peer->name, hint);
}

}  // namespace kvferry::core
