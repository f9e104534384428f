// A node's links to its peers: their leases, and which messages reach a flow.

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/protocol/node.h"

namespace kvferry::core {

void Node::on_peer_up(const Hello& theirs, Paths paths) {
  if (links_.contains(theirs.node)) {
    on_peer_down(theirs.node, {ErrorCode::kPeerLost, "it has connected again"});
  }
  const auto peer = meet(hello(), theirs, std::move(paths));
  const Lease lease(hello().lease, theirs.lease, now_);
  links_.emplace(peer->id, Link{peer, lease, lease.next_timer()});
  link_timers_.emplace(lease.next_timer(), peer->id);
  after_peer_up(peer);
}

void Node::on_peer_down(NodeId id, const Failure& failure) {
  if (const auto gone = links_.extract(id)) {
    const Link& link = gone.mapped();
    link_timers_.erase({link.timer, id});
    const Failure loss{failure.code,
                       fmt::format("{} lost {}: {}", name_, link.peer->name, failure.message)};
    std::vector<ClaimId> claims(link.tied.begin(), link.tied.end());
    std::sort(claims.begin(), claims.end());
    for (const ClaimId claim : claims) {
      if (!claims_.at(claim).binding_to(id)->settled) fail(claim, loss);
    }
  }
  after_peer_down(id, failure);
}

void Node::check_links() {
  while (!link_timers_.empty() && link_timers_.begin()->first <= now_) {
    const NodeId id = link_timers_.begin()->second;
    Link& link = links_.at(id);
    if (link.lease.expired(now_)) {
      hang_up(id, {ErrorCode::kPeerLost, silence()});
    } else if (!link.abandoned.empty() && now_ >= link.stuck_since + hello().lease) {
      hang_up(id, {ErrorCode::kTransport, "its data path has been " + silence()});
    } else {
      if (link.lease.heartbeat_due(now_)) send(id, Heartbeat{});
      auto timer = link_timers_.extract(link_timers_.begin());
      timer.value().first = link.timer = link.lease.next_timer();
      link_timers_.insert(std::move(timer));
    }
  }
}

void Node::hang_up(NodeId peer, const Failure& failure) {
  emit(action::HangUp{peer, failure.message});
  on_peer_down(peer, failure);
}

std::string Node::silence() const {
  return fmt::format("silent for {:g} s", Seconds(hello().lease).count());
}

void Node::abandon(ChunkKey key) {
  const auto it = links_.find(key.peer);
  if (it == links_.end()) return;
  if (it->second.abandoned.empty()) it->second.stuck_since = now_;
  it->second.abandoned.insert(key.chunk);
}

void Node::note_carried(ChunkKey key, bool whole) {
  const auto it = links_.find(key.peer);
  if (it == links_.end()) return;
  it->second.abandoned.erase(key.chunk);
  if (whole) it->second.stuck_since = now_;
}

void Node::on_peer_message(NodeId from, const Message& message) {
  const auto link = links_.find(from);
  if (link == links_.end()) return;
  link->second.lease.heard(now_);

  const Route* const route = route_of(message);
  if (route == nullptr) return;
  // Claim numbers start again with every process; only the identities tell them apart.
  if (route->from.node != from || route->to.node != hello().node) return;

  ClaimState* const flow = live(route->to.claim);
  if (flow == nullptr) {
    // A claim that has ended confirms nothing. It only tells a latecomer why.
    if (std::holds_alternative<Bind>(message)) turn_away(*route);
    return;
  }
  if (const auto* const abort = std::get_if<Abort>(&message)) {
    Binding* const binding = flow->binding_to(from);
    if (binding != nullptr && binding->claim == route->from.claim && !binding->settled) {
      binding->settled = true;  // no need to tell it what it has told us
      fail(flow->id, abort->failure);
    }
    return;
  }
  const std::shared_ptr<const Peer> peer = link->second.peer;
  on_routed(*flow, peer, *route, message);
}

void Node::turn_away(const Route& route) {
  const auto known = recent_failures_.find(route.to.claim);
  send(route.from.node,
       Abort{{route.to, route.from},
             known != recent_failures_.end()
                 ? known->second
                 : Failure{ErrorCode::kDuplicate, name_ + " no longer offers this request id"}});
}

std::shared_ptr<const Peer> Node::find_peer(NodeId id) const {
  const auto it = links_.find(id);
  return it == links_.end() ? nullptr : it->second.peer;
}

Route Node::route_to(const ClaimState& flow, const Binding& binding) const {
  return {{hello().node, flow.id}, {binding.peer->id, binding.claim}};
}

void Node::send(NodeId peer, Message message) {
  const auto link = links_.find(peer);
  if (link == links_.end()) return;
  link->second.lease.spoke(now_);
  emit(action::ToPeer{peer, std::move(message)});
}

}  // namespace kvferry::core
