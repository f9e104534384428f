#include "transport/peers.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace kvferry::transport {

Peers::Peers(net::EventLoop& loop, const NodeResources& node, Transports transports, net::Key key,
             PeerEvents& events)
    : transports_(std::move(transports)),
      key_(std::move(key)),
      context_{loop, node, transports_, events,
               [this](Connection& connection) { on_greeted(connection); }} {}

void Peers::accept(net::Link link) {
  Connection& connection = connections_.emplace_back(context_, std::move(link));
  if (connections_.size() <= kMaxConnections) return;
  connection.fail({ErrorCode::kRefused,
                   fmt::format("it has reached its limit of {} connections", kMaxConnections)});
}

void Peers::on_greeted(Connection& connection) {
  Connection* const old = std::exchange(latest_[*connection.peer()], &connection);
  if (old != nullptr) old->fail({ErrorCode::kPeerLost, "it has given this link up for a new one"});
}

void Peers::dial(core::NodeId peer, const std::string& address) {
  try {
    const net::Address parsed = net::Address::parse(address, "the sender's address");
    latest_[peer] = &connections_.emplace_back(context_, peer, parsed, key_);
  } catch (const std::invalid_argument& error) {
    context_.events.on_peer_down(peer, {ErrorCode::kProtocol, error.what()});
  }
}

void Peers::hang_up(core::NodeId peer, const std::string& reason) {
  if (Connection* const connection = find(peer)) {
    connection->drop({ErrorCode::kPeerLost, "it hung up, having found this end " + reason});
  }
}

void Peers::close(const core::Failure& failure) {
  for (Connection& connection : connections_) connection.fail(failure);
}

Connection* Peers::find(core::NodeId peer) {
  const auto it = latest_.find(peer);
  return it != latest_.end() && it->second->is_up() ? it->second : nullptr;
}

bool Peers::lends_pools() const {
  return std::ranges::any_of(connections_, &Connection::lends_pools);
}

Activity Peers::poll(core::Time now) {
  Activity activity = Activity::kIdle;
  bool may_open = true;
  for (auto it = connections_.begin(); it != connections_.end();) {
    activity = std::max(activity, it->poll(now, may_open));
    if (!it->is_closed()) {
      ++it;
      continue;
    }
    const auto latest = it->peer() ? latest_.find(*it->peer()) : latest_.end();
    if (latest != latest_.end() && latest->second == &*it) latest_.erase(latest);
    it = connections_.erase(it);
  }
  return activity;
}

core::Time Peers::next_timer() const {
  core::Time next = core::Time::max();
  for (const Connection& connection : connections_) next = std::min(next, connection.next_timer());
  return next;
}

}  // namespace kvferry::transport
