// The takers of a standing offer.
//
// Those that want much are served one after another. That takes no longer in all, and each can
// publish its copy while the others still wait, who then move to it. The last two are
// served together: if a holder falls idle meanwhile, the one that moves there has a part already.

#include <algorithm>

#include "core/protocol/mismatch.h"
#include "core/protocol/send_pipeline.h"

namespace kvferry::core {
namespace {

/// One that wants no more than so many chunks through the host does not queue.
constexpr int64_t kFewChunks = 4;

}  // namespace

void SendPipeline::on_taker(ClaimState& claim, const PeerPtr& peer, const Bind& bind) {
  if (const Binding* const old = claim.binding_to(peer->hello.node)) {
    if (old->claim > bind.route.from.claim) return;
    dismiss(claim, *peer, std::nullopt);  // a node has one claim for an id, so that one has ended
  }
  std::optional<Failure> failure = claims_.obstacle(claim, *peer);
  if (!failure)
    failure = find_prefix_mismatch(node_.hello.shard, claim.wants, peer->hello.shard, bind.wants);
  if (failure) return links_.send(peer->link, Abort{{bind.route.to, bind.route.from}, *failure});

  int64_t bytes = 0;
  for (const Piece& piece : peer->plan.pieces) {
    if (const Want* const want = find_want(bind.wants, node_.hello.shard.groups[piece.group].name))
      bytes += piece.row_bytes * (want->num_tokens - want->skip_tokens);
  }
  const bool queues = bytes > kFewChunks * peer->chunk_bytes[Staging::kHost];
  Binding& binding = claims_.bind(claim, peer, bind.route.from.claim);
  Outflow& out = outflows_.at(claim.id);
  out.targets[peer->link] = {bind.wants_slots, latest_chunks_[peer->link], queues};
  if (!queues) return catch_up(claim, binding);
  out.queue.push_back(peer->hello.node);
  with_queues_.insert(claim.id);
}

void SendPipeline::on_peer_failed(ClaimState& claim, const Peer& peer, const Failure& failure) {
  dismiss(claim, peer, failure);
}

void SendPipeline::dismiss(ClaimState& claim, const Peer& taker,
                           const std::optional<Failure>& why) {
  Outflow& out = outflows_.at(claim.id);
  drop_chunks(claim, taker.link);
  out.targets.erase(taker.link);
  std::erase(out.queue, taker.hello.node);
  claims_.unbind(claim, taker.hello.node, why);
  for (; out.targets.size() <= 2 && !out.queue.empty(); out.queue.pop_front()) {
    Binding& binding = *claim.binding_to(out.queue.front());
    out.targets.at(binding.peer->link).queued = false;
    out.admitted = out.heard = node_.now;
    catch_up(claim, binding);
  }
  if (out.queue.empty()) with_queues_.erase(claim.id);
}

/// Nobody waits long for a taker that has stalled, or is slow.
Time SendPipeline::next_turn(const Outflow& out) const {
  if (out.queue.size() == out.targets.size()) return node_.now;
  return std::min(out.heard + node_.patience.stall, out.admitted + node_.hello.lease / 2);
}

Time SendPipeline::next_timer() const {
  Time next = Time::max();
  for (const ClaimId id : with_queues_) next = std::min(next, next_turn(outflows_.at(id)));
  return next;
}

void SendPipeline::admit_takers() {
  std::erase_if(with_queues_, [this](ClaimId id) {
    Outflow& out = outflows_.at(id);
    if (next_turn(out) > node_.now) return false;
    ClaimState& claim = *claims_.live(id);
    Binding& binding = *claim.binding_to(out.queue.front());
    out.queue.pop_front();
    out.targets.at(binding.peer->link).queued = false;
    out.admitted = out.heard = node_.now;
    catch_up(claim, binding);
    return out.queue.empty();
  });
}

}  // namespace kvferry::core
