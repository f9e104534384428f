// The control links of a simulated rank, kept as the engine keeps them.

#include <fmt/core.h>

#include <algorithm>

#include "sim/process.h"
#include "sim/world.h"

namespace kvferry::sim {

// ---- The coordinator ----

void Process::join() {
  if (!listening_) return;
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
  node().claims().on_coordinator_message(core::Pair{any_claim(*this),
                                                    {sender.id(), any_claim(sender)},
                                                    sender.node_->hello().address,
                                                    random_.pick({0U, 0U, 0U, 2U}),
                                                    sender.node_->hello().shard.instance});
  act();
}

// ---- Either ----

void Process::on_message(Connection& connection, const core::Message& message) {
  if (&connection == coordinator_) {
    if (!welcomed_) {
      if (!std::holds_alternative<core::Heartbeat>(message)) return;
      act_now();
      if (!listening_) return;
      welcomed_ = true;
      node().claims().on_coordinator_up();
    }
    if (const auto* const extension = std::get_if<core::Extend>(&message)) {
      allow_until(extension->request, extension->duration);
    }
    node().claims().on_coordinator_message(message);
  } else if (const auto link = link_of(connection)) {
    node().links().on_message(*link, message);
  }
  act();
}

void Process::on_closed(Connection& connection) {
  if (&connection == coordinator_) {
    if (welcomed_) node().claims().on_coordinator_down("the connection closed");
    rejoin();
  } else if (const auto link = link_of(connection)) {
    node().links().on_down(*link, {ErrorCode::kPeerLost, "the connection closed"});
  }
  act();
}

// ---- Peers ----

/// Accepts the connection if it is new.
std::optional<core::LinkId> Process::link_of(Connection& connection) {
  for (const auto& [link, known] : links_) {
    if (known == &connection) return link;
  }
  if (connection.end_of(*this) == 0 || !connection.open[1]) return std::nullopt;
  if (!listening_) {
    network_.close(connection, *this);
    return std::nullopt;
  }
  const bool crossed = std::ranges::any_of(
      links_, [&](const auto& link) { return link.second->ends[1] == connection.ends[0]; });
  world_.tally().crossed_dials += crossed ? 1 : 0;
  return links_.emplace(node().links().accept(), &connection).first->first;
}

void Process::perform(const core::action::StopListening& /*action*/) {
  listening_ = false;
  rejoin();
}

void Process::perform(const core::action::Dial& dial) {
  Process& other = world_.process_at(std::stoi(dial.address));
  Connection& connection = *(links_[dial.link] = &network_.connect(*this, other));
  if (!other.alive) network_.close(connection, other);
}

void Process::perform(const core::action::CloseLink& close) {
  network_.close(*links_.extract(close.link).mapped(), *this);
}

/// A sender must only ever accept a claim that asked this very process for this very claim.
void Process::check_route(const Process& other, const core::Message& message) {
  if (const auto* const bind = std::get_if<core::Bind>(&message)) {
    transfer(bind->route.from.claim).bound.push_back(bind->route.to);
    world_.tally().early_binds += bind->route.to.claim == core::kUnknownClaim ? 1 : 0;
  } else if (const auto* const accept = std::get_if<core::Accept>(&message)) {
    const core::Route& route = accept->route;
    const size_t index = core::number(route.to.claim) - 1;
    KVFERRY_INSIST(
        index < other.transfers_.size() &&
            std::ranges::any_of(other.transfers_[index].bound,
                                [&](core::ClaimRef asked) {
                                  return asked == route.from ||
                                         (asked == core::ClaimRef{id(), core::kUnknownClaim} &&
                                          other.transfers_[index].request ==
                                              transfer(route.from.claim).request);
                                }),
        "{} took up a hand-over that was meant for another process", name);
  }
}

void Process::perform(core::action::ToPeer& action) {
  Connection& connection = *links_.at(action.link);
  const auto& other = static_cast<Process&>(connection.other(*this));
  check_route(other, action.message);
  if (core::route_of(action.message) != nullptr && random_.percent(scenario_.weather.stray)) {
    world_.stray(other, [from = id(), message = action.message](Process& there) {
      for (const Role role : {Role::kSender, Role::kReceiver}) {
        const core::PeerPtr peer = there.node().links().peer(from, role);
        if (!peer) continue;
        there.node().links().on_message(peer->link, message);
        return there.act();
      }
    });
  }
  network_.send(connection, *this, std::move(action.message));
}

}  // namespace kvferry::sim
