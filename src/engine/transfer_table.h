#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "engine/transfer_state.h"

namespace kvferry::engine {

/// A node's transfers that are pending, and those whose end nobody has been told of. Safe to use
/// from any thread. A transfer's lock may be held when calling it.
///
/// A caller that has never polled may never do so. Until it does, old ends to which it holds no
/// handle are let go.
class TransferTable {
 public:
  TransferTable() = default;
  ~TransferTable();
  TransferTable(const TransferTable&) = delete;
  TransferTable& operator=(const TransferTable&) = delete;

  /// Throws std::invalid_argument if a transfer with this id could not start now.
  void check(std::string_view request) const;
  /// Checks again, and runs `start` before `close` can return.
  void admit(const std::shared_ptr<TransferState>& transfer, const std::function<void()>& start);
  void close();
  /// After `close`. Says whether none is pending.
  bool wait_until_empty(core::Duration timeout);

  /// Runs `show` in the same step, so whoever sees an end can also poll it and reuse its id.
  void retire(const TransferState& transfer, const std::function<void()>& show);
  void mark_reported(const TransferState& transfer);
  /// Throws std::runtime_error, once, if ends that the caller has never seen were let go.
  std::vector<std::shared_ptr<TransferState>> take_unreported(core::Role role);
  std::vector<std::shared_ptr<TransferState>> pending() const;
  /// Readable while any end is unreported. Asking for it counts as a poll.
  int descriptor();

 private:
  using Transfers = std::list<std::shared_ptr<TransferState>>;

  void check_locked(std::string_view request) const;
  void let_old_ends_go();
  void raise_descriptor();
  /// Unless an end is left.
  void lower_descriptor();

  mutable std::mutex mutex_;
  std::condition_variable emptied_;
  bool closed_ = false;
  std::unordered_map<std::string_view, std::shared_ptr<TransferState>> pending_;
  Transfers unreported_;  // in the order of their ends
  std::unordered_map<core::ClaimId, Transfers::iterator> places_;
  bool polled_ = false;
  int descriptor_ = -1;
  bool readable_ = false;
  size_t most_pending_ = 0;
  int64_t bytes_until_sweep_ = 0;
  int64_t unseen_ends_lost_ = 0;
};

}  // namespace kvferry::engine
