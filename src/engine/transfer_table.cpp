#include "engine/transfer_table.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/limits.h"
#include "base/require.h"
#include "base/text.h"

namespace kvferry::engine {
namespace {

/// What the latest ends may take before the first poll.
constexpr int64_t kKeptBytes = int64_t{16} << 20;

int64_t bytes_of(const TransferState& ended) { return 1024 + ended.payload_bytes(); }

}  // namespace

TransferTable::~TransferTable() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

void TransferTable::check(std::string_view request) const {
  const std::lock_guard lock(mutex_);
  check_locked(request);
}

void TransferTable::check_locked(std::string_view request) const {
  KVFERRY_REQUIRE(!closed_, "request {} cannot start: this node is draining or closed",
                  quote(request));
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
  most_pending_ = std::max(most_pending_, pending_.size());
  start();
}

void TransferTable::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
}

bool TransferTable::wait_until_empty(core::Duration timeout) {
  std::unique_lock lock(mutex_);
  return emptied_.wait_for(lock, timeout, [this] { return pending_.empty(); });
}

int TransferTable::descriptor() {
  const std::lock_guard lock(mutex_);
  if (descriptor_ < 0) descriptor_ = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  polled_ = true;
  if (!readable_ && !unreported_.empty()) raise_descriptor();
  return descriptor_;
}

/// For every end, since an edge-triggered reader may have left the other role's behind.
void TransferTable::raise_descriptor() {
  if (descriptor_ < 0) return;
  readable_ = true;
  static_cast<void>(eventfd_write(descriptor_, 1));  // the count has 64 bits
}

void TransferTable::lower_descriptor() {
  if (!unreported_.empty() || !std::exchange(readable_, false)) return;
  eventfd_t count = 0;
  static_cast<void>(eventfd_read(descriptor_, &count));
}

void TransferTable::retire(const TransferState& transfer, const std::function<void()>& show) {
  const std::lock_guard lock(mutex_);
  auto entry = pending_.extract(transfer.request());
  places_.emplace(transfer.claim(),
                  unreported_.insert(unreported_.end(), std::move(entry.mapped())));
  if (!polled_) bytes_until_sweep_ -= bytes_of(transfer);
  if (!polled_ && bytes_until_sweep_ < 0) let_old_ends_go();
  show();
  raise_descriptor();
  if (closed_ && pending_.empty()) emptied_.notify_all();
}

/// Keeps at least as many as have been pending at once, for a caller that starts a burst and only
/// then begins to poll.
void TransferTable::let_old_ends_go() {
  auto newer = unreported_.end();
  int64_t bytes = 0;
  for (size_t kept = 0;
       newer != unreported_.begin() && (bytes < kKeptBytes || kept < most_pending_); ++kept) {
    bytes += bytes_of(**--newer);
  }
  for (auto old = unreported_.begin(); old != newer;) {
    if (old->use_count() > 1) {
      bytes += bytes_of(**old++);
      continue;
    }
    unseen_ends_lost_ += (*old)->was_seen_ended() ? 0 : 1;
    places_.erase((*old)->claim());
    old = unreported_.erase(old);
  }
  bytes_until_sweep_ = std::max(bytes, kKeptBytes) / 8;
}

void TransferTable::mark_reported(const TransferState& transfer) {
  const std::lock_guard lock(mutex_);
  if (const auto place = places_.extract(transfer.claim())) unreported_.erase(place.mapped());
  lower_descriptor();
}

std::vector<std::shared_ptr<TransferState>> TransferTable::take_unreported(core::Role role) {
  const std::lock_guard lock(mutex_);
  polled_ = true;
  if (const int64_t lost = std::exchange(unseen_ends_lost_, 0); lost > 0) {
    throw std::runtime_error(fmt::format(
        "{} transfers ended long before the first poll, and were not kept; poll once before "
        "starting any, and all are",
        lost));
  }
  std::vector<std::shared_ptr<TransferState>> transfers;
  for (auto it = unreported_.begin(); it != unreported_.end();) {
    if ((*it)->role() != role) {
      ++it;
      continue;
    }
    places_.erase(transfers.emplace_back(std::move(*it))->claim());
    it = unreported_.erase(it);
  }
  lower_descriptor();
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
