#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/cache/ledger.h"
#include "core/protocol/actions.h"
#include "core/protocol/offer.h"
#include "kvferry/cache.h"

namespace kvferry::engine {

class TransferTable;

/// Slots that a cache's ledger counts as in use for as long as this lasts.
class SlotClaim {
 public:
  /// Throws std::invalid_argument if another transfer is in the way.
  SlotClaim(const KvCache& cache, core::Blocks slots, core::Access access);
  SlotClaim(SlotClaim&& other) noexcept
      : cache_(std::move(other.cache_)), slots_(std::exchange(other.slots_, {})) {}
  SlotClaim& operator=(SlotClaim&&) = delete;
  ~SlotClaim();

 private:
  KvCache cache_;
  core::Blocks slots_;
};

/// What a sender's calls have said so far, kept to refuse a bad one at the call.
struct Promise {
  /// By group.
  std::vector<std::optional<int32_t>> num_tokens;
  std::vector<core::Offer> offers;
  bool payload_later = false;
  bool finished = false;
  bool standing = false;
};

/// One transfer as its callers see it. They read it from any thread; the node's thread ends it.
class TransferState {
 public:
  TransferState(core::Role role, std::string request, core::ClaimId claim,
                std::vector<SlotClaim> claims, Promise promise = {})
      : role_(role),
        request_(std::move(request)),
        claim_(claim),
        claims_(std::move(claims)),
        promise_(std::move(promise)) {}

  core::Role role() const { return role_; }
  const std::string& request() const { return request_; }
  core::ClaimId claim() const { return claim_; }
  bool is_published() const { return promise_.standing; }

  State state() const { return state_.load(std::memory_order_acquire); }
  /// The state, for a caller.
  State show_state() const;
  bool was_seen_ended() const { return seen_ended_; }
  /// Once it is ending.
  int64_t payload_bytes() const { return end_.payload ? std::ssize(*end_.payload) : 0; }
  std::optional<TransferError> error() const;
  Report report() const;
  /// Its peer, while it has something to move.
  std::optional<std::string> moving_with() const;
  std::optional<std::string> payload() const;
  /// By group; empty unless it is done.
  std::vector<int32_t> num_tokens() const;
  std::optional<std::map<std::string, int64_t>> skip_tokens() const;

  // These return false if the time ran out first.
  bool wait_for_end(std::optional<core::Duration> timeout) const;
  bool wait_for_layer_or_end(int32_t layer, std::optional<core::Duration> timeout) const;

  /// Runs `call` now if the transfer has ended, and otherwise on the node's thread when it has.
  void when_ended(std::function<void()> call);

  /// Runs `change` with the transfer held still. `claims` is null if it has ended.
  void amend(const std::function<void(Promise& promise, std::vector<SlotClaim>* claims)>& change);

  // For the node's thread.
  void on_reserved(std::map<std::string, int64_t> skip_tokens);
  void on_progress(Report report, const core::Stopwatch& moving);
  void on_layers(const core::RangeSet& layers);
  /// The slots and the id are free before anyone can see the new state.
  void end(core::action::End end, TransferTable& table);

 private:
  template <typename Predicate>
  bool wait(std::optional<core::Duration> timeout, Predicate predicate) const;

  /// Sets the times as the caller sees them, which began before the node's thread heard of it.
  void time(Report& report, core::Time now, Seconds moving) const;

  const core::Time started_ = core::Time::clock::now();
  const core::Role role_;
  const std::string request_;
  const core::ClaimId claim_;
  std::atomic<State> state_ = State::kPending;
  mutable std::atomic<bool> seen_ended_ = false;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::vector<SlotClaim> claims_;
  Promise promise_;
  std::optional<std::map<std::string, int64_t>> skip_tokens_;
  core::RangeSet layers_;
  mutable bool layers_awaited_ = false;  // or every layer would wake those who wait for the end
  core::action::End end_;                // until then, only its report
  core::Stopwatch moving_;
  mutable double shown_waiting_s_ = 0;
  std::vector<std::function<void()>> when_ended_;
};

}  // namespace kvferry::engine
