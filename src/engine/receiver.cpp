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
  return reserve(request_id, slots, options, /*standing=*/false);
}

Incoming Receiver::fetch(std::string_view id, Slots slots, const FetchOptions& options) {
  return fetch(id, engine::as_groups(engine_->settings(), slots), options);
}

Incoming Receiver::fetch(std::string_view id, const SlotGroups& slots,
                         const FetchOptions& options) {
  return reserve(id, slots, {options.skip_tokens, options.timeout, options.stream},
                 /*standing=*/true);
}

Incoming Receiver::reserve(std::string_view id, const SlotGroups& slots,
                           const ReceiveOptions& options, bool standing) {
  const engine::Settings& settings = engine_->settings();
  const core::ClaimId claim = engine_->next_claim(id);
  const std::vector<Slots> lists = engine::by_group(settings, slots);
  const auto skips = engine::prefixes_by_group(settings, options.skip_tokens, "skip_tokens");
  core::check_name("sender", options.sender);

  core::Reservation reservation{.request = std::string(id),
                                .timeout = engine::checked_timeout(options.timeout),
                                .sender = options.sender,
                                .standing = standing};
  if (options.min_tokens)
    reservation.min_tokens = engine::prefixes_by_group(settings, *options.min_tokens, "min_tokens");
  std::vector<engine::SlotClaim> claims;
  for (size_t group = 0; group < lists.size(); ++group) {
    const int32_t count = core::Pool::count_tokens(lists[group]);
    const auto require_prefix = [&](const char* what, std::optional<int32_t> prefix) {
      KVFERRY_REQUIRE(prefix <= count, "{} is {}, but there are only {} slots{}", what, *prefix,
                      count, engine::in_group(settings, group));
    };
    require_prefix("skip_tokens", skips[group]);
    if (options.min_tokens) require_prefix("min_tokens", reservation.min_tokens[group]);
    const KvCache& cache = settings.cache(group);
    const int32_t skip = skips[group].value_or(0);
    const core::Blocks wanted = core::Pool::of(cache).checked(lists[group], skip);
    claims.emplace_back(cache, wanted, core::Access::kWrite);
    reservation.slots.emplace_back(skip, wanted);
  }
  engine::command::Reserve reserve{
      {}, std::move(reservation), engine::fence_after(settings.device, options.stream)};

  auto transfer = std::make_shared<engine::TransferState>(core::Role::kReceiver, std::string(id),
                                                          claim, std::move(claims));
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

int Receiver::descriptor() { return engine_->table().descriptor(); }

bool Receiver::drain(Seconds timeout) { return engine_->drain(timeout); }

void Receiver::close(Seconds drain) { engine_->close(drain); }

}  // namespace kvferry
