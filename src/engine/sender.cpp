#include "kvferry/sender.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/limits.h"
#include "base/require.h"
#include "core/cache/pool.h"
#include "engine/arguments.h"
#include "engine/engine.h"

namespace kvferry {
namespace {

namespace command = engine::command;

core::Payload checked_payload(const std::optional<std::string>& payload) {
  KVFERRY_REQUIRE(!payload || payload->size() <= kMaxPayloadBytes,
                  "the payload is {} bytes long; the limit is {}", payload->size(),
                  kMaxPayloadBytes);
  return payload ? core::make_payload(*payload) : nullptr;
}

core::RangeSet checked_layers(const engine::Settings& settings, size_t group,
                              const std::optional<std::vector<int>>& named) {
  core::RangeSet held = settings.node.hello.shard.groups[group].layers();
  if (!named) return held;
  core::RangeSet layers;
  for (const int layer : *named) {
    KVFERRY_REQUIRE(layer >= 0 && layer < held.bounds().end && held.contains({layer, layer + 1}),
                    "this rank has no layer {}{}; it has {}", layer,
                    engine::in_group(settings, group), held.to_string());
    KVFERRY_REQUIRE(!layers.contains({layer, layer + 1}), "layer {} is given twice", layer);
    layers.add({layer, layer + 1});
  }
  return layers;
}

}  // namespace

Sender::Sender(const KvCache& cache, const Options& options)
    : Sender(engine::as_groups(cache), options) {}

Sender::Sender(const CacheGroups& caches, const Options& options)
    : engine_(engine::Engine::start(core::Role::kSender, caches, options)) {}

Outgoing Sender::send(std::string_view request_id, Slots slots, const SendOptions& options) {
  return send(request_id, engine::as_groups(engine_->settings(), slots), options);
}

Outgoing Sender::send(std::string_view request_id, const SlotGroups& slots,
                      const SendOptions& options) {
  return offer(request_id, slots, options, /*standing=*/false);
}

Outgoing Sender::publish(std::string_view id, Slots slots, const PublishOptions& options) {
  return publish(id, engine::as_groups(engine_->settings(), slots), options);
}

Outgoing Sender::publish(std::string_view id, const SlotGroups& slots,
                         const PublishOptions& options) {
  return offer(id, slots, {options.timeout, options.stream, options.payload}, /*standing=*/true);
}

Outgoing Sender::offer(std::string_view id, const SlotGroups& slots, const SendOptions& options,
                       bool standing) {
  const engine::Settings& settings = engine_->settings();
  const core::ClaimId claim = engine_->next_claim(id);
  const std::vector<Slots> lists = engine::by_group(settings, slots);
  core::Opening opening{.request = std::string(id),
                        .timeout = engine::checked_timeout(options.timeout),
                        .payload = checked_payload(options.payload),
                        .standing = standing};
  const engine::Fence fence = engine::fence_after(settings.device, options.stream);

  std::vector<engine::Command> commands(1);  // the first will open it
  std::vector<engine::SlotClaim> claims;
  for (size_t group = 0; group < lists.size(); ++group) {
    const KvCache& cache = settings.cache(group);
    core::Push push{static_cast<int32_t>(group), checked_layers(settings, group, std::nullopt), 0,
                    core::Pool::of(cache).checked(lists[group])};
    claims.emplace_back(cache, push.slots, core::Access::kRead);
    opening.num_tokens.emplace_back(push.tokens().end);
    commands.emplace_back(command::Push{claim, std::move(push), fence});
  }
  commands.emplace_back(command::Finish{claim});

  auto transfer = std::make_shared<engine::TransferState>(
      core::Role::kSender, opening.request, claim, std::move(claims),
      engine::Promise{.finished = true, .standing = standing});
  commands.front() = command::Open{transfer, std::move(opening)};
  engine_->begin(transfer, std::move(commands));
  return {engine_, std::move(transfer)};
}

Outgoing Sender::open(std::string_view request_id, const OpenOptions& options) {
  const engine::Settings& settings = engine_->settings();
  const core::ClaimId claim = engine_->next_claim(request_id);
  KVFERRY_REQUIRE(!options.payload || !options.payload_later,
                  "a payload is given, and also promised for later");
  core::Opening opening{
      std::string(request_id), engine::checked_timeout(options.timeout),
      engine::by_group(settings, options.num_tokens.value_or(std::map<std::string, int64_t>()),
                       "num_tokens"),
      checked_payload(options.payload), options.payload_later};

  auto transfer = std::make_shared<engine::TransferState>(
      core::Role::kSender, opening.request, claim, std::vector<engine::SlotClaim>(),
      engine::Promise{opening.num_tokens, std::vector<core::Offer>(settings.caches.size()),
                      options.payload_later});
  engine_->begin(transfer, {command::Open{transfer, std::move(opening)}});
  return {engine_, std::move(transfer)};
}

std::vector<Outgoing> Sender::poll() {
  std::vector<Outgoing> ended;
  for (auto& transfer : engine_->table().take_unreported(core::Role::kSender))
    ended.push_back({engine_, std::move(transfer)});
  return ended;
}

void Sender::cancel(std::string_view request_id) { engine_->cancel(request_id); }

void Sender::extend(std::string_view request_id, Seconds duration) {
  engine_->extend(request_id, duration);
}

int Sender::descriptor() { return engine_->table().descriptor(); }

bool Sender::drain(Seconds timeout) { return engine_->drain(timeout); }

void Sender::close(Seconds drain) { engine_->close(drain); }

bool Sender::still_lends_pools() const { return engine_->still_lends_pools(); }

void Outgoing::push(Slots slots, const PushOptions& options) const {
  const engine::Settings& settings = engine().settings();
  const size_t group = engine::group_number(settings, options.group);
  const KvCache& cache = settings.cache(group);
  core::Push push{static_cast<int32_t>(group), checked_layers(settings, group, options.layers), 0,
                  core::Pool::of(cache).checked(slots)};
  KVFERRY_REQUIRE(
      options.first_token >= 0 && options.first_token <= kMaxTokens - std::ssize(push.slots),
      "first_token is {}; with {} slots it must be from 0 to {}", options.first_token,
      push.slots.size(), kMaxTokens - std::ssize(push.slots));
  push.first_token = static_cast<int32_t>(options.first_token);
  engine::Fence fence = engine::fence_after(cache.layout().device, options.stream);

  shared()->amend([&](engine::Promise& promise, std::vector<engine::SlotClaim>* claims) {
    KVFERRY_REQUIRE(!promise.finished, "nothing can be pushed after finish, or after send");
    const std::optional<int32_t> count = promise.num_tokens[group];
    KVFERRY_REQUIRE(!count || push.tokens().end <= *count,
                    "the push ends at token {}, but num_tokens is {}{}", push.tokens().end, *count,
                    engine::in_group(settings, group));
    if (push.layers.empty() || claims == nullptr) return;
    std::vector<engine::SlotClaim> fresh;  // all or none
    for (core::Blocks& some : promise.offers[group].new_slots(push))
      fresh.emplace_back(cache, std::move(some), core::Access::kRead);
    std::ranges::move(fresh, std::back_inserter(*claims));
    promise.offers[group].add(push);
    engine().post(command::Push{shared()->claim(), std::move(push), std::move(fence)});
  });
}

void Outgoing::finish(const std::optional<std::string>& payload) const {
  finish(FinishOptions{payload});
}

void Outgoing::finish(const FinishOptions& options) const {
  const engine::Settings& settings = engine().settings();
  command::Finish finish{shared()->claim(), checked_payload(options.payload)};
  if (options.num_tokens)
    finish.num_tokens = engine::prefixes_by_group(settings, *options.num_tokens, "num_tokens");
  shared()->amend([&](engine::Promise& promise, const std::vector<engine::SlotClaim>* claims) {
    KVFERRY_REQUIRE(!options.payload || (promise.payload_later && !promise.finished),
                    "finish takes a payload only once, and only if open promised it for later");
    KVFERRY_REQUIRE(!options.num_tokens || !promise.finished,
                    "finish takes num_tokens only once, and not after send");
    for (size_t group = 0; claims != nullptr && group < finish.num_tokens.size(); ++group) {
      const std::optional<int32_t> count = finish.num_tokens[group];
      const int32_t pushed = promise.offers[group].slots().size();
      KVFERRY_REQUIRE(count.value_or(pushed) >= pushed,
                      "num_tokens is {}, but token {} has been pushed{}", *count, pushed - 1,
                      engine::in_group(settings, group));
      KVFERRY_REQUIRE(count <= promise.num_tokens[group].value_or(kMaxTokens),
                      "num_tokens is {}, but open was given {}{}", *count,
                      *promise.num_tokens[group], engine::in_group(settings, group));
    }
    if (!std::exchange(promise.finished, true)) engine().post(std::move(finish));
  });
}

std::optional<std::map<std::string, int64_t>> Outgoing::skip_tokens() const {
  return shared()->skip_tokens();
}

}  // namespace kvferry
