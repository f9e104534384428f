#include "coordinator/metrics.h"

#include <algorithm>

#include "metrics/page.h"

namespace kvferry::coordinator {

void Metrics::refresh(core::Time now, const core::CoordinatorMachine& machine, bool unconfirmed) {
  server_.beat(now);
  next_refresh_ = now + metrics::Server::kBeatTime;
  core::Status roll = machine.roll_call();
  const std::lock_guard lock(mutex_);
  roll_ = std::move(roll);
  outcomes_ = machine.outcomes();
  unconfirmed_ = unconfirmed;
}

std::string Metrics::page() const {
  metrics::Page page;
  const std::lock_guard lock(mutex_);
  const auto sum_by_role = [&](auto figure) {
    for (const core::Role role : {core::Role::kSender, core::Role::kReceiver, core::Role::kBoth}) {
      int64_t sum = 0;
      for (const core::NodeStatus& node : roll_.nodes) sum += node.role == role ? figure(node) : 0;
      page.value("role", core::to_string(role), static_cast<double>(sum));
    }
  };
  page.family("coordinator_nodes", "Ranks that are connected.");
  sum_by_role([](const core::NodeStatus&) { return int64_t{1}; });
  page.family("coordinator_pending_claims", "Offers and reservations that have not ended.");
  sum_by_role([](const core::NodeStatus& node) { return node.pending_claims; });
  page.family("coordinator_held_pages", "Pages that those claims cover.");
  sum_by_role([](const core::NodeStatus& node) { return node.held_pages; });
  const auto count = [](const auto& rows, bool value, auto field) {
    return static_cast<double>(std::ranges::count(rows, value, field));
  };
  page.family("coordinator_node_states", "Ranks by state, and hosts that are being refused.")
      .value("state", "ready", count(roll_.nodes, false, &core::NodeStatus::draining))
      .value("state", "draining", count(roll_.nodes, true, &core::NodeStatus::draining))
      .value("state", "lost", count(roll_.absent, false, &core::AbsentStatus::refused))
      .value("state", "refused", count(roll_.absent, true, &core::AbsentStatus::refused));
  page.family("coordinator_without_etcd", "1 while it serves on after its lease in etcd.")
      .value(unconfirmed_ ? 1 : 0);
  page.family("tokens", "How many tokens it accepts.").value(key_.count_tokens());
  page.outcomes("coordinator_", outcomes_);
  return page.text();
}

}  // namespace kvferry::coordinator
