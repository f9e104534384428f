#include "engine/ticket.h"

#include <utility>

#include "core/pool.h"
#include "core/text.h"
#include "engine/roster.h"

namespace kvferry::engine {

SlotClaim::SlotClaim(const KvCache& cache, std::vector<int32_t> slots, core::Access access)
    : cache_(cache), slots_(std::move(slots)) {
  core::Pool::of(cache_).ledger().claim(slots_, access);
}

SlotClaim::~SlotClaim() {
  if (!slots_.empty()) core::Pool::of(cache_).ledger().release(slots_);
}

std::optional<TransferError> Ticket::error() const {
  const std::lock_guard lock(mutex_);
  if (!end_.failure) return std::nullopt;
  return TransferError(end_.failure->code, "request " + core::quote(request_) + ": " +
                                               core::printable(end_.failure->message));
}

Report Ticket::report() const {
  const std::lock_guard lock(mutex_);
  return end_.report;
}

std::optional<std::string> Ticket::payload() const {
  const std::lock_guard lock(mutex_);
  return end_.failure ? std::nullopt : end_.payload;
}

std::optional<std::map<std::string, int64_t>> Ticket::skip_tokens() const {
  const std::lock_guard lock(mutex_);
  return skip_tokens_;
}

template <typename Predicate>
bool Ticket::wait(std::optional<core::Duration> timeout, Predicate predicate) const {
  std::unique_lock lock(mutex_);
  if (timeout) return changed_.wait_for(lock, *timeout, predicate);
  changed_.wait(lock, predicate);
  return true;
}

bool Ticket::wait_for_end(std::optional<core::Duration> timeout) const {
  return wait(timeout, [&] { return state() != State::kPending; });
}

bool Ticket::wait_for_layer_or_end(int32_t layer, std::optional<core::Duration> timeout) const {
  return wait(timeout, [&] {
    layers_awaited_ = true;
    return state() != State::kPending || layers_.contains({layer, layer + 1});
  });
}

void Ticket::when_ended(std::function<void()> call) {
  {
    const std::lock_guard lock(mutex_);
    if (state() == State::kPending) return when_ended_.push_back(std::move(call));
  }
  call();
}

void Ticket::amend(const std::function<void(Promise&, std::vector<SlotClaim>*)>& change) {
  const std::lock_guard lock(mutex_);
  change(promise_, state() == State::kPending ? &claims_ : nullptr);
}

void Ticket::on_reserved(std::map<std::string, int64_t> skip_tokens) {
  const std::lock_guard lock(mutex_);
  skip_tokens_ = std::move(skip_tokens);
}

void Ticket::on_layers(const core::RangeSet& layers) {
  const std::lock_guard lock(mutex_);
  for (const core::Range range : layers) layers_.add(range);
  if (layers_awaited_) changed_.notify_all();
}

void Ticket::end(core::action::End end, Roster& roster) {
  const State state = !end.failure                                 ? State::kDone
                      : end.failure->code == ErrorCode::kCancelled ? State::kCancelled
                                                                   : State::kFailed;
  {
    const std::lock_guard lock(mutex_);
    claims_.clear();
    end_ = std::move(end);
    roster.retire(*this, [&] { state_.store(state, std::memory_order_release); });
  }
  changed_.notify_all();
  for (const std::function<void()>& call : std::exchange(when_ended_, {})) call();
}

}  // namespace kvferry::engine
