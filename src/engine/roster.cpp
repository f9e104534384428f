#include "engine/roster.h"

#include "core/limits.h"
#include "core/require.h"
#include "core/text.h"

namespace kvferry::engine {
namespace {

/// A caller that only ever reads `state` must not make the list grow for good.
constexpr size_t kMaxUnreported = 2 * core::kMaxPendingTransfers;

}  // namespace

void Roster::check(std::string_view request) const {
  const std::lock_guard lock(mutex_);
  check_locked(request);
}

void Roster::check_locked(std::string_view request) const {
  KVFERRY_REQUIRE(!closed_, "request {} cannot start: this node is closed", core::quote(request));
  KVFERRY_REQUIRE(!pending_.contains(request), "request {} is already pending on this node",
                  core::quote(request));
  KVFERRY_REQUIRE(
      pending_.size() < core::kMaxPendingTransfers,
      "request {} cannot start: this node has reached its limit of {} pending transfers",
      core::quote(request), core::kMaxPendingTransfers);
}

void Roster::admit(const std::shared_ptr<Ticket>& ticket, const std::function<void()>& start) {
  const std::lock_guard lock(mutex_);
  check_locked(ticket->request());
  pending_.emplace(ticket->request(), ticket);
  start();
}

void Roster::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
}

void Roster::retire(const Ticket& ticket, const std::function<void()>& show) {
  const std::lock_guard lock(mutex_);
  auto entry = pending_.extract(ticket.request());
  places_.emplace(ticket.claim(), unreported_.insert(unreported_.end(), std::move(entry.mapped())));
  if (unreported_.size() > kMaxUnreported) {
    places_.erase(unreported_.front()->claim());
    unreported_.pop_front();
  }
  show();
}

void Roster::mark_reported(const Ticket& ticket) {
  const std::lock_guard lock(mutex_);
  if (const auto place = places_.extract(ticket.claim())) unreported_.erase(place.mapped());
}

std::vector<std::shared_ptr<Ticket>> Roster::take_unreported() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Ticket>> tickets(unreported_.begin(), unreported_.end());
  for (const std::shared_ptr<Ticket>& ticket : tickets) places_.erase(ticket->claim());
  unreported_.clear();
  return tickets;
}

std::vector<std::shared_ptr<Ticket>> Roster::pending() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Ticket>> tickets;
  tickets.reserve(pending_.size());
  for (const auto& [request, ticket] : pending_) tickets.push_back(ticket);
  return tickets;
}

}  // namespace kvferry::engine
