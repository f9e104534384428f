#include "kvferry/transfer.h"

#include "base/require.h"
#include "base/text.h"
#include "engine/engine.h"
#include "kvferry/receiver.h"

namespace kvferry {
namespace {

std::optional<core::Duration> checked(std::optional<Seconds> timeout) {
  return timeout ? std::optional(engine::checked_duration("timeout", *timeout)) : std::nullopt;
}

void check_may_wait(const engine::TransferState& transfer, const char* call,
                    std::optional<Seconds> timeout) {
  if (transfer.state() == State::kPending && timeout != Seconds::zero())
    engine::check_may_wait(call);
}

}  // namespace

engine::Engine& Transfer::engine() const {
  engine_->check_process();
  return *engine_;
}

const std::string& Transfer::request_id() const { return shared_->request(); }

State Transfer::state() const {
  const State state = shared_->show_state();
  if (state == State::kPending) engine_->check_process();
  return state;
}

std::optional<TransferError> Transfer::error() const { return shared_->error(); }

Report Transfer::report() const { return shared_->report(); }

void Transfer::wait(std::optional<Seconds> timeout) const {
  engine::TransferTable& table = engine().table();
  check_may_wait(*shared_, "wait", timeout);
  if (!shared_->wait_for_end(checked(timeout))) {
    throw TimeoutError(fmt::format("request {} is still pending after {:g} s", quote(request_id()),
                                   timeout->count()));
  }
  table.mark_reported(*shared_);
  if (std::optional<TransferError> failure = error()) throw *std::move(failure);
}

void Transfer::cancel(bool wait) const {
  if (state() != State::kPending) return;
  if (wait) engine::check_may_wait("cancel");
  engine().post(engine::command::CancelClaim{shared_->claim()});
  if (wait) shared_->wait_for_end(std::nullopt);
}

void Transfer::on_end(std::function<void()> callback) const {
  KVFERRY_REQUIRE(callback != nullptr, "the callback is empty");
  state() == State::kPending ? shared_->when_ended(std::move(callback)) : callback();
}

void Incoming::wait_layer(int layer, std::optional<Seconds> timeout) const {
  const core::RangeSet layers = engine().settings().node.hello.shard.layers();
  KVFERRY_REQUIRE(layer >= 0 && layer < layers.bounds().end && layers.contains({layer, layer + 1}),
                  "this rank has no layer {}; it has {}", layer, layers.to_string());
  check_may_wait(*shared(), "wait_layer", timeout);
  if (!shared()->wait_for_layer_or_end(layer, checked(timeout))) {
    throw TimeoutError(fmt::format("layer {} of request {} has not arrived after {:g} s", layer,
                                   quote(request_id()), timeout->count()));
  }
  // After a failure the slots are free, so even a layer that had arrived is of no use.
  if (std::optional<TransferError> failure = error()) throw *std::move(failure);
}

std::optional<std::string> Incoming::payload() const { return shared()->payload(); }

std::optional<std::map<std::string, int64_t>> Incoming::num_tokens() const {
  const std::vector<int32_t> counts = shared()->num_tokens();
  if (counts.empty()) return std::nullopt;
  std::map<std::string, int64_t> by_name;
  for (auto count = counts.begin(); const auto& [name, cache] : engine().settings().caches)
    by_name[name] = *count++;
  return by_name;
}

}  // namespace kvferry
