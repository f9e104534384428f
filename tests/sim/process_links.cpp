// The control links of a simulated rank, kept as the engine keeps them.

#include <fmt/core.h>

#include <algorithm>

#include "sim/process.h"
#include "sim/world.h"

namespace kvferry::sim {

// ---- The coordinator ----

void Process::join() {
  CoordinatorHost& host = world_.coordinator();
  Connection& connection = *(coordinator_ = &network_.connect(*this, host));
  network_.send(connection, *this, node_->hello());
  network_.after(host.alive ? kLease : kStep, this, [this, &connection] {
    if (coordinator_ == &connection && !welcomed_) rejoin();
  });
}

void Process::rejoin() {
  if (coordinator_ == nullptr) return;
  network_.close(*std::exchange(coordinator_, nullptr), *this);
  welcomed_ = false;
  network_.after(up_to(random_, kLease / 4), this, [this] { join(); });
}

void Process::perform(core::action::ToCoordinator& action) {
  if (welcomed_) network_.send(*coordinator_, *this, std::move(action.message));
}

void Process::perform(const core::action::Reconnect& /*action*/) { rejoin(); }

void Process::pair_blindly(const Process& sender) {
  if (transfers_.empty() || sender.transfers_.empty()) return;
  const auto any_claim = [&](const Process& process) {
    return core::ClaimId(random_.between(1, static_cast<int>(process.transfers_.size())));
  };
  node().on_coordinator_message(core::Pair{
      any_claim(*this), {sender.id(), any_claim(sender)}, sender.node_->hello().address});
  act();
}

// ---- Either ----

void Process::on_message(Connection& connection, const core::Message& message) {
  if (&connection == coordinator_) {
    if (!welcomed_) {
      if (!std::holds_alternative<core::Heartbeat>(message)) return;
      act_now();
      welcomed_ = true;
      node().on_coordinator_up();
    }
    if (const auto* const extension = std::get_if<core::Extend>(&message)) {
      allow_until(extension->request, extension->duration);
    }
    node().on_coordinator_message(message);
  } else {
    node().on_peer_message(static_cast<Process&>(connection.other(*this)).id(), message);
  }
  act();
}

void Process::on_closed(Connection& connection) {
  if (&connection == coordinator_) {
    if (welcomed_) node().on_coordinator_down("the connection closed");
    rejoin();
    return act();
  }
  const core::NodeId peer = static_cast<Process&>(connection.other(*this)).id();
  if (const auto link = links_.find(peer); link != links_.end() && link->second == &connection) {
    drop_link(peer);
    node().on_peer_down(peer, {ErrorCode::kPeerLost, "the connection closed"});
    act();
  }
}

// ---- Peers ----

void Process::perform(const core::action::Dial& dial) {
  KVFERRY_INSIST(!links_.contains(dial.peer) && !dialling_.contains(dial.peer),
                 "{} dialled a peer twice", name);
  Process& other = world_.process_at(std::stoi(dial.address));
  Connection& connection = *(dialling_[dial.peer] = &network_.connect(*this, other));
  network_.in_order(connection, *this, [&other, &connection, peer = dial.peer] {
    other.on_dialled(connection, peer);
  });
  network_.after(other.alive ? kLease : kStep, this, [this, &connection, peer = dial.peer] {
    give_up_dial(peer, connection, "no answer");
  });
}

void Process::on_dialled(Connection& connection, core::NodeId expected) {
  auto& caller = static_cast<Process&>(connection.other(*this));
  if (expected == id()) link_up(connection);
  network_.in_order(connection, *this, [&caller, &connection, expected, found = id()] {
    if (found != expected) return caller.give_up_dial(expected, connection, "a stranger answered");
    if (!connection.open[connection.end_of(caller)]) return;
    caller.dialling_.erase(expected);
    caller.link_up(connection);
  });
}

void Process::give_up_dial(core::NodeId peer, Connection& connection, const char* reason) {
  const auto dial = dialling_.find(peer);
  if (dial == dialling_.end() || dial->second != &connection) return;
  dialling_.erase(dial);
  network_.close(connection, *this);
  node().on_peer_down(peer, {ErrorCode::kPeerLost, reason});
  act();
}

void Process::link_up(Connection& connection) {
  auto& other = static_cast<Process&>(connection.other(*this));
  act_now();
  if (links_.contains(other.id())) {
    drop_link(other.id());
    node().on_peer_down(other.id(), {ErrorCode::kPeerLost, "it has connected again"});
    act_now();
  }
  links_[other.id()] = &connection;
  mapped_[other.id()] = &other;
  node().on_peer_up(other.node_->hello(), scenario_.paths);
  world_.haunt(index_);
  act();
}

void Process::drop_link(core::NodeId peer) {
  const auto link = links_.extract(peer);
  if (link.empty()) return;
  network_.close(*link.mapped(), *this);
  for (auto& [key, carrying] : carries_) {
    if (key.peer == peer) doom(key, carrying);
  }
}

void Process::perform(const core::action::HangUp& hang_up) {
  network_.trace(*this, hang_up.reason);
  drop_link(hang_up.peer);
}

/// A sender must only ever accept a claim that asked this very process for this very claim.
void Process::check_route(const core::Message& message) {
  if (const auto* const bind = std::get_if<core::Bind>(&message)) {
    transfer(bind->route.from.claim).bound.push_back(bind->route.to);
  } else if (const auto* const accept = std::get_if<core::Accept>(&message)) {
    const core::Route& route = accept->route;
    const std::vector<core::ClaimRef>& bound =
        mapped_.at(route.to.node)->transfer(route.to.claim).bound;
    KVFERRY_INSIST(std::count(bound.begin(), bound.end(), route.from) == 1,
                   "{} took up a hand-over that was meant for another process", name);
  }
}

void Process::perform(core::action::ToPeer& action) {
  check_route(action.message);
  const auto link = links_.find(action.peer);
  if (link == links_.end()) return;
  if (core::route_of(action.message) != nullptr && random_.percent(scenario_.weather.stray)) {
    world_.stray(*mapped_.at(action.peer), [from = id(), message = action.message](Process& there) {
      there.node().on_peer_message(from, message);
      there.act();
    });
  }
  network_.send(*link->second, *this, std::move(action.message));
}

}  // namespace kvferry::sim
