#include "engine/transfer_state.h"

#include <utility>

#include "base/text.h"
#include "core/cache/pool.h"
#include "engine/transfer_table.h"

namespace kvferry::engine {

SlotClaim::SlotClaim(const KvCache& cache, core::Blocks slots, core::Access access)
    : cache_(cache), slots_(std::move(slots)) {
  core::Pool::of(cache_).claim(slots_, access);
}

SlotClaim::~SlotClaim() {
  if (slots_.size() > 0) core::Pool::of(cache_).release(slots_);
}

State TransferState::show_state() const {
  const State shown = state();
  if (shown != State::kPending) seen_ended_ = true;
  return shown;
}

std::optional<TransferError> TransferState::error() const {
  const std::lock_guard lock(mutex_);
  if (!end_.failure) return std::nullopt;
  return TransferError(end_.failure->code,
                       "request " + quote(request_) + ": " + printable(end_.failure->message));
}

Report TransferState::report() const {
  const std::lock_guard lock(mutex_);
  return end_.report;
}

std::optional<std::string> TransferState::payload() const {
  const std::lock_guard lock(mutex_);
  return end_.payload ? std::optional(*end_.payload) : std::nullopt;
}

std::vector<int32_t> TransferState::num_tokens() const {
  const std::lock_guard lock(mutex_);
  return end_.failure ? std::vector<int32_t>() : end_.num_tokens;
}

std::optional<std::map<std::string, int64_t>> TransferState::skip_tokens() const {
  const std::lock_guard lock(mutex_);
  return skip_tokens_;
}

template <typename Predicate>
bool TransferState::wait(std::optional<core::Duration> timeout, Predicate predicate) const {
  std::unique_lock lock(mutex_);
  if (timeout) return changed_.wait_for(lock, *timeout, predicate);
  changed_.wait(lock, predicate);
  return true;
}

bool TransferState::wait_for_end(std::optional<core::Duration> timeout) const {
  return wait(timeout, [&] { return state() != State::kPending; });
}

bool TransferState::wait_for_layer_or_end(int32_t layer,
                                          std::optional<core::Duration> timeout) const {
  return wait(timeout, [&] {
    layers_awaited_ = true;
    return state() != State::kPending || layers_.contains({layer, layer + 1});
  });
}

void TransferState::when_ended(std::function<void()> call) {
  {
    const std::lock_guard lock(mutex_);
    if (state() == State::kPending) return when_ended_.push_back(std::move(call));
  }
  call();
}

void TransferState::amend(const std::function<void(Promise&, std::vector<SlotClaim>*)>& change) {
  const std::lock_guard lock(mutex_);
  change(promise_, state() == State::kPending ? &claims_ : nullptr);
}

void TransferState::on_reserved(std::map<std::string, int64_t> skip_tokens) {
  const std::lock_guard lock(mutex_);
  skip_tokens_ = std::move(skip_tokens);
}

void TransferState::on_layers(const core::RangeSet& layers) {
  const std::lock_guard lock(mutex_);
  for (const core::Range range : layers) layers_.add(range);
  if (layers_awaited_) changed_.notify_all();
}

void TransferState::end(core::action::End end, TransferTable& table) {
  const State state = !end.failure                                 ? State::kDone
                      : end.failure->code == ErrorCode::kCancelled ? State::kCancelled
                                                                   : State::kFailed;
  {
    const std::lock_guard lock(mutex_);
    claims_.clear();
    promise_.offers.clear();
    end_ = std::move(end);
    table.retire(*this, [&] { state_.store(state, std::memory_order_release); });
  }
  changed_.notify_all();
  for (const std::function<void()>& call : std::exchange(when_ended_, {})) call();
}

}  // namespace kvferry::engine
