#include "coordinator/metrics.h"

namespace kvferry::coordinator {

void Metrics::refresh(core::Time now, std::vector<core::NodeStatus> nodes) {
  server_.beat(now);
  next_refresh_ = now + metrics::Server::kBeatTime;
  const std::lock_guard lock(mutex_);
  nodes_ = std::move(nodes);
}

std::string Metrics::page() const {
  metrics::Page page;
  const std::lock_guard lock(mutex_);
  const auto sum_by_role = [&](auto figure) {
    for (const core::Role role : {core::Role::kSender, core::Role::kReceiver, core::Role::kBoth}) {
      int64_t sum = 0;
      for (const core::NodeStatus& node : nodes_) sum += node.role == role ? figure(node) : 0;
      page.value("role", core::to_string(role), static_cast<double>(sum));
    }
  };
  page.family("coordinator_nodes", "Ranks that are connected.");
  sum_by_role([](const core::NodeStatus&) { return int64_t{1}; });
  page.family("coordinator_pending_claims", "Offers and reservations that have not ended.");
  sum_by_role([](const core::NodeStatus& node) { return node.pending_claims; });
  page.family("coordinator_held_pages", "Pages that those claims cover.");
  sum_by_role([](const core::NodeStatus& node) { return node.held_pages; });
  outcomes_.write(page, "coordinator_");
  return page.text();
}

}  // namespace kvferry::coordinator
