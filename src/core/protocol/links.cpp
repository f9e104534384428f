#include "core/protocol/links.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/assert.h"
#include "core/protocol/mismatch.h"

namespace kvferry::core {

LinkId Links::add(State state) {
  const LinkId id{++links_made_};
  links_.emplace(id, Link{state});
  set_timer(id, node_.after(node_.patience.greeting));
  return id;
}

void Links::set_timer(LinkId id, Time time) {
  timers_.erase({std::exchange(links_.at(id).timer, time), id});
  if (time != Time::max()) timers_.emplace(time, id);
}

// ---- The handshake ----

LinkId Links::accept() {
  const LinkId id = add(State::kAccepted);
  if (links_.size() > kMaxConnections) {
    const Failure full{ErrorCode::kRefused,
                       fmt::format("it has reached its limit of {} connections", kMaxConnections)};
    drop(id, full, full);
  }
  return id;
}

void Links::dial(NodeId node, const std::string& address) {
  if (current_.contains(node)) return;
  const LinkId id = current_[node] = add(State::kDialled);
  links_.at(id).theirs = {.node = node, .address = address};
  ++dials_;
  node_.emit(action::Dial{id, address});
  say_hello(id);
}

void Links::say_hello(LinkId id) {
  Hello hello = node_.hello;
  hello.dials = dials_;
  node_.emit(action::ToPeer{id, std::move(hello)});
}

void Links::on_message(LinkId id, const Message& message) {
  const auto it = links_.find(id);
  if (it == links_.end()) return;
  Link& link = it->second;
  if (link.state == State::kClosing) {
    if (!std::holds_alternative<Leave>(message)) return;
    link.lent = false;
    if (link.mappings == 0) discard(id);
  } else if (const auto* const refusal = std::get_if<Refusal>(&message)) {
    drop(id, refusal->failure, std::nullopt);
  } else if (link.state == State::kUp) {
    link.lease->heard(node_.now);
    note_use(id, link, message);
    observer_.on_peer_message(id, message);
  } else if (std::holds_alternative<Hello>(message) && link.state != State::kParked) {
    on_hello(id, std::get<Hello>(message));
  } else {
    const Failure odd{ErrorCode::kProtocol,
                      "a message came out of turn; is each address what it is taken for?"};
    drop(id, odd, odd);
  }
}

void Links::on_hello(LinkId id, const Hello& hello) {
  if (const std::optional<Failure> mismatch = find_version_mismatch(hello)) {
    return drop(id, *mismatch, mismatch);
  }
  Link& link = links_.at(id);
  const bool dialled = link.state == State::kDialled;
  if (!plays(hello.shard.role, dialled ? Role::kSender : Role::kReceiver) ||
      (dialled ? hello.node != link.theirs.node : hello.node == node_.hello.node)) {
    const Failure stranger{ErrorCode::kPeerLost, "another process has taken its address"};
    return drop(id, stranger, stranger);
  }
  link.theirs = hello;
  const auto rival = current_.find(hello.node);
  dialled || rival == current_.end() ? bring_up(id) : on_rival(id, rival->second);
}

/// A node that has a link, or is being dialled, has dialled this one.
void Links::on_rival(LinkId id, LinkId rival) {
  Link& link = links_.at(id);
  const NodeId node = link.theirs.node;
  if (links_.at(rival).state == State::kUp) {
    if (link.theirs.dials <= links_.at(rival).theirs.dials) return discard(id);  // long given up
    drop(rival, {ErrorCode::kPeerLost, "it has given this link up for a new one"}, std::nullopt);
  } else if (node_.hello.node < node) {
    // This node's dial should win, but a firewall may pass only theirs.
    if (const auto older = parked_.find(node); older != parked_.end()) discard(older->second);
    link.state = State::kParked;
    parked_[node] = id;
    return set_timer(id, node_.now + (link.timer - node_.now) / 3);
  } else {
    discard(rival);
  }
  bring_up(id);
}

void Links::bring_up(LinkId id) {
  Link& link = links_.at(id);
  const NodeId node = link.theirs.node;
  if (const auto parked = parked_.extract(node); parked && parked.mapped() != id)
    discard(parked.mapped());
  if (std::exchange(link.state, State::kUp) != State::kDialled) say_hello(id);
  const LinkId current = current_.emplace(node, id).first->second;
  KVFERRY_ASSERT(current == id);
  by_instance_.emplace(link.theirs.shard.instance, id);
  for (const Role role : {Role::kSender, Role::kReceiver}) {
    if (plays(node_.hello.shard.role, role) && plays(link.theirs.shard.role, opposite(role))) {
      link.peers[number(role)] = meet(node_.hello, role, link.theirs, id);
    }
  }
  // Opening the first channels may keep either end from its heartbeats.
  link.lease.emplace(node_.after(node_.patience.opening) - node_.now, link.theirs.lease, node_.now);
  set_timer(id, link.lease->next_timer());
  observer_.on_peer_up(node);
}

// ---- While it is up ----

void Links::note_use(LinkId id, Link& link, const Message& message) {
  if (link.used || route_of(message) == nullptr) return;
  link.used = true;
  link.lease->set_patience(node_.hello.lease);
  link.lease->heard(node_.now);
  set_timer(id, link.lease->next_timer());
}

void Links::send(LinkId id, Message message) {
  const auto it = links_.find(id);
  if (it == links_.end() || it->second.state != State::kUp) return;
  it->second.lease->spoke(node_.now);
  note_use(id, it->second, message);
  node_.emit(action::ToPeer{id, std::move(message)});
}

PeerPtr Links::peer(LinkId id, Role role) const {
  const auto it = links_.find(id);
  return it == links_.end() || it->second.state != State::kUp ? nullptr
                                                              : it->second.peers[number(role)];
}

PeerPtr Links::peer(NodeId node, Role role) const {
  const auto it = current_.find(node);
  return it == current_.end() ? nullptr : peer(it->second, role);
}

std::vector<PeerPtr> Links::senders_of(const std::string& instance) const {
  std::vector<PeerPtr> senders;
  for (auto it = by_instance_.lower_bound({instance, {}});
       it != by_instance_.end() && it->first == instance; ++it) {
    if (PeerPtr sender = peer(it->second, Role::kReceiver)) senders.push_back(std::move(sender));
  }
  std::ranges::reverse(senders);
  return senders;
}

void Links::on_timer() {
  while (next_timer() <= node_.now) {
    const LinkId id = timers_.begin()->second;
    Link& link = links_.at(id);
    if (link.state == State::kParked) {
      discard(current_.at(link.theirs.node));
      bring_up(id);
    } else if (link.state != State::kUp) {
      drop(id, {ErrorCode::kPeerLost, "the handshake timed out"}, std::nullopt);
    } else if (link.lease->expired(node_.now)) {
      const double lease_s = Seconds(link.lease->patience()).count();
      drop(id, {ErrorCode::kPeerLost, fmt::format("silent for {:g} s", lease_s)},
           Failure{ErrorCode::kPeerLost,
                   fmt::format("it heard nothing from this end for {:g} s, and hung up", lease_s)});
    } else {
      if (link.lease->heartbeat_due(node_.now)) send(id, Heartbeat{});
      set_timer(id, link.lease->next_timer());
    }
  }
}

// ---- Parting ----

void Links::on_down(LinkId id, const Failure& failure) {
  const auto it = links_.find(id);
  if (it == links_.end()) return;
  Link& link = it->second;
  link.lent = false;
  if (link.state == State::kClosing) return part(id);
  const std::string& address = link.theirs.address;
  const bool hint = link.state == State::kDialled && failure.code == ErrorCode::kPeerLost &&
                    (address.starts_with("127.") || address.starts_with("[::1]"));
  drop(
      id,
      {failure.code,
       failure.message +
           (hint ? "; if it is on another machine, its `listen` or `advertise` must not be loopback"
                 : "")},
      std::nullopt);
}

void Links::drop_all(const Failure& failure) {
  while (!parked_.empty()) discard(parked_.begin()->second);
  for (auto it = links_.begin(); it != links_.end();) {
    const auto& [id, link] = *it++;
    if (link.state != State::kClosing) drop(id, failure, failure);
  }
}

void Links::drop(LinkId id, const Failure& failure, const std::optional<Failure>& why) {
  Link& link = links_.at(id);
  const NodeId node = link.theirs.node;
  if (why) node_.emit(action::ToPeer{id, Refusal{*why}});
  if (link.state == State::kUp) {
    link.state = State::kClosing;
    current_.erase(node);
    by_instance_.erase({link.theirs.shard.instance, id});
    set_timer(id, Time::max());
    observer_.on_peer_down(node, id, failure);
    return part(id);
  }
  const bool dialled = link.state == State::kDialled;
  discard(id);
  if (!dialled) {
    node_.emit(
        action::Note{action::Note::Kind::kInfo,
                     fmt::format("{} turned a connection away: {}", node_.name, failure.message)});
  } else if (const auto parked = parked_.find(node); parked != parked_.end()) {
    bring_up(parked->second);
  } else {
    observer_.on_peer_down(node, id, failure);
  }
}

/// A peer learns that its pools are unmapped when the link closes. Two that have lent theirs to
/// each other would both wait for that, so they say it instead.
void Links::part(LinkId id) {
  const Link& link = links_.at(id);
  if (link.mappings > 0) return;
  link.lent ? node_.emit(action::ToPeer{id, Leave{}}) : discard(id);
}

void Links::discard(LinkId id) {
  set_timer(id, Time::max());
  const Link link = std::move(links_.extract(id).mapped());
  KVFERRY_ASSERT(link.state != State::kUp && link.mappings == 0);
  if (link.state == State::kDialled) current_.erase(link.theirs.node);
  if (link.state == State::kParked) parked_.erase(link.theirs.node);
  node_.emit(action::CloseLink{id});
}

void Links::count_mappings(LinkId id, int change) {
  Link& link = links_.at(id);
  link.mappings += change;
  if (link.state == State::kClosing) part(id);
}

bool Links::lends_pools() const {
  return std::ranges::any_of(links_, [](const auto& entry) { return entry.second.lent; });
}

}  // namespace kvferry::core
