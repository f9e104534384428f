#include "engine/transfer_table.h"

#include "base/limits.h"
#include "base/require.h"
#include "base/text.h"

namespace kvferry::engine {
namespace {

/// A caller that only ever reads `state` must not make the list grow for good.
constexpr size_t kMaxUnreported = 2 * kMaxPendingTransfers;

}  // namespace

void TransferTable::check(std::string_view request) const {
  const std::lock_guard lock(mutex_);
  check_locked(request);
}

void TransferTable::check_locked(std::string_view request) const {
  KVFERRY_REQUIRE(!closed_, "request {} cannot start: this node is closed", quote(request));
  KVFERRY_REQUIRE(!pending_.contains(request), "request {} is already pending on this node",
                  quote(request));
  KVFERRY_REQUIRE(
      pending_.size() < kMaxPendingTransfers,
      "request {} cannot start: this node has reached its limit of {} pending transfers",
      quote(request), kMaxPendingTransfers);
}

void TransferTable::admit(const std::shared_ptr<TransferState>& transfer,
                          const std::function<void()>& start) {
  const std::lock_guard lock(mutex_);
  check_locked(transfer->request());
  pending_.emplace(transfer->request(), transfer);
  start();
}

void TransferTable::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
}

void TransferTable::retire(const TransferState& transfer, const std::function<void()>& show) {
  const std::lock_guard lock(mutex_);
  auto entry = pending_.extract(transfer.request());
  places_.emplace(transfer.claim(),
                  unreported_.insert(unreported_.end(), std::move(entry.mapped())));
  if (unreported_.size() > kMaxUnreported) {
    places_.erase(unreported_.front()->claim());
    unreported_.pop_front();
  }
  show();
}

void TransferTable::mark_reported(const TransferState& transfer) {
  const std::lock_guard lock(mutex_);
  if (const auto place = places_.extract(transfer.claim())) unreported_.erase(place.mapped());
}

std::vector<std::shared_ptr<TransferState>> TransferTable::take_unreported() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<TransferState>> transfers(unreported_.begin(), unreported_.end());
  for (const std::shared_ptr<TransferState>& transfer : transfers) places_.erase(transfer->claim());
  unreported_.clear();
  return transfers;
}

std::vector<std::shared_ptr<TransferState>> TransferTable::pending() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<TransferState>> transfers;
  transfers.reserve(pending_.size());
  for (const auto& [request, transfer] : pending_) transfers.push_back(transfer);
  return transfers;
}

}  // namespace kvferry::engine
