#include "core/protocol/send_pipeline.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/limits.h"
#include "core/protocol/mismatch.h"
#include "core/protocol/turns.h"

namespace kvferry::core {
namespace {

/// Keeps a Ready within the message limit, with a slot for every token.
constexpr int32_t kTokensPerNotice = 1 << 18;

/// An honest receiver has a few grants outstanding; the rest is room for repeats.
constexpr size_t kMaxWaitingGrants = 1024;

/// The most that the codec is trusted with: on a core that it may share with the network stack, and
/// within the default share of a GPU.
constexpr double kHostCodecBytesPerS = 4e9;
constexpr double kGpuCodecBytesPerS = 40e9;

}  // namespace

void SendPipeline::open(ClaimId id, Opening opening) {
  Outflow& out = outflows_[id];
  for (const std::optional<int32_t> count : opening.num_tokens) out.groups.push_back({count});
  out.payload = std::move(opening.payload);
  out.payload_later = opening.payload_later;
  claims_.start({this, Role::kSender, id, std::move(opening.request),
                 std::vector<SlotTable>(out.groups.size()),
                 opening.standing ? counts_of(out) : std::vector<Want>(), opening.standing},
                opening.timeout);
}

void SendPipeline::push(ClaimId id, const Push& push) {
  ClaimState* const claim = claims_.live(id);
  const Range tokens = push.tokens();
  if (claim == nullptr || tokens.empty()) return;
  Outflow& out = outflows_.at(id);
  Group& group = out.groups[push.group];
  if (tokens.end > group.most_tokens) {
    return claims_.fail(
        id, token_count_mismatch(node_.hello.shard, claim->bindings.front().peer->hello.shard,
                                 node_.hello.shard.groups[push.group].name, tokens.end,
                                 group.most_tokens));
  }

  SlotTable& slots = claim->slots[push.group];
  const std::vector<Blocks> fresh = slots.add(tokens.begin, push.slots);
  group.pushed.resize(std::max<size_t>(group.pushed.size(), push.layers.bounds().end));
  for (const Range layers : push.layers) {
    for (int32_t layer = layers.begin; layer < layers.end; ++layer) group.pushed[layer].add(tokens);
  }
  for (int32_t first = tokens.begin; first < tokens.end; first += kTokensPerNotice) {
    const Range window{first, std::min(first + kTokensPerNotice, tokens.end)};
    out.notices.push_back(
        {push.group, push.layers, window, TokenSet(window).without(slots.present())});
    for (Binding& binding : claim->bindings) notify(*claim, binding, out.notices.back());
  }
  for (const Blocks& some : fresh) claims_.report_pages(*claim, push.group, some);
}

void SendPipeline::finish(ClaimId id, Payload payload,
                          const std::vector<std::optional<int32_t>>& num_tokens) {
  ClaimState* const claim = claims_.live(id);
  if (claim == nullptr) return;
  Outflow& out = outflows_.at(id);
  // The receivers judge whether they will take that many.
  for (size_t index = 0; index < num_tokens.size(); ++index) {
    if (num_tokens[index]) out.groups[index].num_tokens = num_tokens[index];
  }
  if (out.payload_later) out.payload = std::move(payload);
  out.finished = true;
  const std::vector<Want> counts = claim->standing ? std::vector<Want>() : counts_of(out);
  for (const Binding& binding : claim->bindings) {
    const Target& target = out.targets.at(binding.peer->link);
    if (target.queued) continue;
    if (out.payload_later) claims_.send(*claim, binding, Accept{{}, out.payload, counts});
    claims_.send(*claim, binding, Seal{{}, target.ready_count, counts});
  }
  out.payload_later = false;
}

std::vector<Want> SendPipeline::counts_of(const Outflow& out) const {
  std::vector<Want> counts;
  for (size_t index = 0; index < out.groups.size(); ++index) {
    if (const std::optional<int32_t> count = out.groups[index].num_tokens)
      counts.push_back({node_.hello.shard.groups[index].name, *count});
  }
  return counts;
}

/// Tells a receiver all that has happened so far.
void SendPipeline::catch_up(ClaimState& claim, Binding& binding) {
  const Outflow& out = outflows_.at(claim.id);
  const std::vector<Want> counts = claim.standing ? std::vector<Want>() : counts_of(out);
  for (const Notice& notice : out.notices) notify(claim, binding, notice);
  if (!out.payload_later) claims_.send(claim, binding, Accept{{}, out.payload, counts});
  if (out.finished)
    claims_.send(claim, binding, Seal{{}, out.targets.at(binding.peer->link).ready_count, counts});
}

void SendPipeline::notify(ClaimState& claim, Binding& binding, const Notice& notice) {
  Outflow& out = outflows_.at(claim.id);
  Target& target = out.targets.at(binding.peer->link);
  if (binding.settled || target.queued) return;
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
  if (target.wants_slots && binding.peer->suits(Staging::kNone, notice.group)) {
    ready.slots = claim.slots[notice.group].select(TokenSet(notice.tokens));
  }
  ++target.ready_count;
  claims_.send(claim, binding, std::move(ready));
  if (notice.tokens.end > out.groups[notice.group].skip_tokens.value_or(0) &&
      notice.absent.count() < notice.tokens.size()) {
    target.last_wanted = target.ready_count;
    claims_.set_moving(claim, binding, true);
  }
}

void SendPipeline::on_routed(ClaimState& claim, const PeerPtr& peer, const Route& route,
                             const Message& message) {
  if (const auto* const bind = std::get_if<Bind>(&message)) return on_bind(claim, peer, *bind);
  Binding& binding = *claim.binding_to(route.from.node);
  Outflow& out = outflows_.at(claim.id);
  out.heard = node_.now;
  std::visit(Overloaded{
                 [&](const Grant& grant) { on_grant(claim, *peer, grant); },
                 [&](const Landed& landed) {
                   const Target& target = out.targets.at(peer->link);
                   const bool moving = landed.drained < target.last_wanted;
                   if (landed.chunk == ChunkId{})
                     return claims_.set_moving(claim, binding, moving && binding.moving);
                   const bool intact =
                       landed.chunk > target.earlier_chunk && !target.spoilt.contains(landed.chunk);
                   claims_.send(claim, binding, Confirm{.chunk = landed.chunk, .intact = intact});
                   if (intact) claims_.count(claim, binding, landed, moving);
                 },
                 [&](const Release&) {
                   claim.standing ? dismiss(claim, *peer, std::nullopt)
                                  : claims_.settle(claim, binding);
                 },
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
  if (bind.standing != claim.standing) {
    const char* const what = claim.standing ? "published this id, which takes a fetch"
                                            : "sent this id, which takes a receive";
    return links_.send(
        peer->link,
        Abort{back, {ErrorCode::kMismatch, fmt::format("{} has {}", node_.name, what)}});
  }
  if (claim.standing) return on_taker(claim, peer, bind);
  std::optional<Failure> failure = claims_.obstacle(claim, *peer);
  if (!failure) failure = adopt(claim, *peer, bind.wants);
  if (failure) {
    links_.send(peer->link, Abort{back, *failure});
    if (failure->code != ErrorCode::kDuplicate) claims_.fail(claim.id, *failure);
    return;
  }

  Binding& binding = claims_.bind(claim, peer, bind.route.from.claim);
  outflows_.at(claim.id).targets[peer->link] = {bind.wants_slots};
  catch_up(claim, binding);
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
    const int32_t least = std::max(group.least_tokens, claim.slots[index].size());
    const int32_t count =
        group.num_tokens.value_or(std::clamp(want->min_tokens(), least, group.most_tokens));
    if (auto mismatch = find_count_mismatch(node_.hello.shard, peer.hello.shard, *want, count))
      return mismatch;
    group.least_tokens = std::max(group.least_tokens, want->min_tokens());
    group.most_tokens = std::min(group.most_tokens, want->num_tokens);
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
  if (unneeded == nullptr || claim.standing || !claim.bindings.empty()) return;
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
  latest_chunks_[peer.link] = std::max(latest_chunks_[peer.link], grant.chunk);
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

  const std::vector<RangeSet>& pushed = outflows_.at(claim.id).groups[group].pushed;
  return region.tokens.without(claim.slots[group].present()).empty() &&
         std::ranges::all_of(pieces, [&](const Piece& piece) {
           return piece.layer < std::ssize(pushed) &&
                  pushed[piece.layer].contains(region.tokens.bounds());
         });
}

// ---- A chunk's way: gathered, then carried ----

void SendPipeline::pump() {
  admit_takers();
  serve_in_turn(grants_, last_served_,
                [this](LinkId /*link*/, std::deque<Grant>& grants) { return gather_next(grants); });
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
  return gauges_.try_emplace(peer.link, codec, path.deep ? 4 : 1).first->second.should_compress();
}

void SendPipeline::on_copied(ChunkKey key, const Copied& copied) {
  Chunk& chunk = chunks_.at(key);
  if (claims_.finish_copy(chunk.claim, copied.failure) == nullptr || chunk.dropped ||
      channels_.find_path(key.channel, chunk.buffer.staging) == nullptr) {
    buffers_.give_back(chunk.buffer, key.channel);
    chunks_.erase(key);
    return;
  }
  if (const auto gauge = gauges_.find(key.channel.link);
      gauge != gauges_.end() && chunk.compressed) {
    // Work that saves nothing is worth it only on a link far slower than the codec.
    const bool in_vain = copied.wire_bytes > chunk.payload_bytes / 100 * 97;
    gauge->second.on_compressed(chunk.payload_bytes, copied.host_time * (in_vain ? 4 : 1));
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
  if (!carried.whole && !chunk.dropped) {
    outflows_.at(chunk.claim).targets.at(key.channel.link).spoilt.insert(key.id);
  }
}

// ---- Ends ----

void SendPipeline::on_link_down(LinkId link) {
  grants_.erase(link);
  gauges_.erase(link);
  latest_chunks_.erase(link);
}

void SendPipeline::drop_chunks(const ClaimState& claim, LinkId link) {
  for (auto& [key, chunk] : chunks_) {
    if (chunk.claim != claim.id || key.channel.link != link) continue;
    if (!std::exchange(chunk.dropped, true) && chunk.wire_bytes) channels_.abandon(key);
  }
  if (const auto waiting = grants_.find(link); waiting != grants_.end())
    std::erase_if(waiting->second,
                  [&](const Grant& grant) { return grant.route.to.claim == claim.id; });
}

void SendPipeline::stop(ClaimState& claim) {
  for (const Binding& binding : claim.bindings) drop_chunks(claim, binding.peer->link);
  with_queues_.erase(claim.id);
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
