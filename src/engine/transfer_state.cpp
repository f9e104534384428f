#include "engine/transfer_state.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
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

void TransferState::time(Report& report, core::Time now, Seconds moving) const {
  report.seconds = Seconds(now - started_).count();
  // Word of a start comes a little late, and what has been shown is not taken back.
  shown_waiting_s_ = std::max(shown_waiting_s_, report.seconds - moving.count());
  report.waiting_seconds = shown_waiting_s_;
}

Report TransferState::report() const {
  const std::lock_guard lock(mutex_);
  Report report = end_.report;
  if (const core::Time now = core::Time::clock::now(); !report.ended)
    time(report, now, moving_.read(now));
  return report;
}

std::optional<std::string> TransferState::moving_with() const {
  const std::lock_guard lock(mutex_);
  return moving_.runs() && !end_.report.ended ? std::optional(end_.report.peer) : std::nullopt;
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

void TransferState::on_progress(Report report, const core::Stopwatch& moving) {
  const std::lock_guard lock(mutex_);
  end_.report = std::move(report);
  moving_ = moving;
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
    const core::Time now = core::Time::clock::now();
    // A node that has stopped by an error has no last report to give.
    const Seconds moving = end.report.ended
                               ? Seconds(end.report.seconds - end.report.waiting_seconds)
                               : Seconds(moving_.read(now));
    if (!end.report.ended) end.report = std::move(end_.report);
    end_ = std::move(end);
    time(end_.report, now, moving);
    end_.report.ended = true;
    table.retire(*this, [&] { state_.store(state, std::memory_order_release); });
  }
  changed_.notify_all();
  for (const std::function<void()>& call : std::exchange(when_ended_, {})) {
    try {
      call();
    } catch (const std::exception& error) {
      log::warn("request {}: its callback has thrown: {}", quote(request_), error.what());
    } catch (...) {
      log::warn("request {}: its callback has thrown", quote(request_));
    }
  }
}

}  // namespace kvferry::engine
