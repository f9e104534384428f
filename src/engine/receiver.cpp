#include "kvferry/receiver.h"

#include "base/require.h"
#include "core/cache/pool.h"
#include "engine/arguments.h"
#include "engine/engine.h"

namespace kvferry {

Receiver::Receiver(const KvCache& cache, const Options& options)
    : Receiver(engine::as_groups(cache), options) {}

Receiver::Receiver(const CacheGroups& caches, const Options& options)
    : engine_(engine::Engine::start(core::Role::kReceiver, caches, options)) {}

Incoming Receiver::receive(std::string_view request_id, Slots slots,
                           const ReceiveOptions& options) {
  return receive(request_id, engine::as_groups(engine_->settings(), slots), options);
}

Incoming Receiver::receive(std::string_view request_id, const SlotGroups& slots,
                           const ReceiveOptions& options) {
  const engine::Settings& settings = engine_->settings();
  const core::ClaimId claim = engine_->next_claim(request_id);
  const std::vector<Slots> lists = engine::by_group(settings, slots);
  const auto skips = engine::by_group(settings, options.skip_tokens, "skip_tokens");
  // One figure for all would skip a recurrent state, which has one slot, along with the prefix.
  KVFERRY_REQUIRE(lists.size() == 1 || options.skip_tokens.index() == 1 || skips[0] == 0,
                  "with several groups, skip_tokens must be given by group");

  engine::command::Reserve reserve{.timeout = engine::checked_timeout(options.timeout)};
  std::vector<engine::SlotClaim> claims;
  for (size_t group = 0; group < lists.size(); ++group) {
    const auto skip = static_cast<size_t>(skips[group].value_or(0));
    KVFERRY_REQUIRE(skip <= lists[group].size(), "skip_tokens is {}, but there are only {} slots{}",
                    skip, lists[group].size(), engine::in_group(settings, group));
    const KvCache& cache = settings.cache(group);
    reserve.slots.push_back(core::Pool::of(cache).checked(lists[group], skip));
    claims.emplace_back(cache, reserve.slots.back(), core::Access::kWrite);
  }
  reserve.fence = engine::fence_after(settings.device, options.stream);

  auto transfer = std::make_shared<engine::TransferState>(
      core::Role::kReceiver, std::string(request_id), claim, std::move(claims));
  reserve.transfer = transfer;
  std::vector<engine::Command> commands;
  commands.emplace_back(std::move(reserve));
  engine_->begin(transfer, std::move(commands));
  return {engine_, std::move(transfer)};
}

std::vector<Incoming> Receiver::poll() {
  std::vector<Incoming> ended;
  for (auto& transfer : engine_->table().take_unreported(core::Role::kReceiver))
    ended.push_back({engine_, std::move(transfer)});
  return ended;
}

void Receiver::cancel(std::string_view request_id) { engine_->cancel(request_id); }

void Receiver::extend(std::string_view request_id, Seconds duration) {
  engine_->extend(request_id, duration);
}

void Receiver::close(Seconds drain) { engine_->close(drain); }

}  // namespace kvferry
