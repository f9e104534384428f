#include "engine/arguments.h"

#include "base/limits.h"
#include "base/require.h"
#include "base/text.h"

namespace kvferry::engine {
namespace {

std::string list_groups(const Settings& settings) {
  std::string names;
  for (const auto& [name, cache] : settings.caches)
    names += (names.empty() ? "" : ", ") + quote(name);
  return names;
}

int32_t checked_count(int64_t count, std::string_view what) {
  KVFERRY_REQUIRE(count >= 0 && count <= kMaxTokens, "{} is {}; it must be from 0 to {}", what,
                  count, kMaxTokens);
  return static_cast<int32_t>(count);
}

}  // namespace

CacheGroups as_groups(const KvCache& cache) { return {{"kv", cache}}; }

size_t group_number(const Settings& settings, const std::optional<std::string>& name) {
  if (!name) {
    KVFERRY_REQUIRE(settings.caches.size() == 1, "a group must be named; the groups are {}",
                    list_groups(settings));
    return 0;
  }
  const auto found = settings.caches.find(*name);
  KVFERRY_REQUIRE(found != settings.caches.end(), "there is no group {}; the groups are {}",
                  quote(name->substr(0, kMaxNameBytes)), list_groups(settings));
  return std::distance(settings.caches.begin(), found);
}

SlotGroups as_groups(const Settings& settings, Slots slots) {
  KVFERRY_REQUIRE(settings.caches.size() == 1, "slots must be given by group; the groups are {}",
                  list_groups(settings));
  return {{settings.caches.begin()->first, slots}};
}

std::vector<Slots> by_group(const Settings& settings, const SlotGroups& slots) {
  std::vector<Slots> lists(settings.caches.size());
  for (const auto& [name, list] : slots) lists[group_number(settings, name)] = list;
  for (const auto& [name, cache] : settings.caches) {
    KVFERRY_REQUIRE(slots.contains(name), "there are no slots for group {}", quote(name));
  }
  return lists;
}

std::vector<std::optional<int32_t>> by_group(const Settings& settings, const TokenCounts& counts,
                                             std::string_view what) {
  std::vector<std::optional<int32_t>> result(settings.caches.size());
  if (const auto* const count = std::get_if<int64_t>(&counts)) {
    result.assign(result.size(), checked_count(*count, what));
  } else {
    for (const auto& [name, own] : std::get<1>(counts)) {
      result[group_number(settings, name)] = checked_count(own, what);
    }
  }
  return result;
}

std::vector<std::optional<int32_t>> prefixes_by_group(const Settings& settings,
                                                      const TokenCounts& counts,
                                                      std::string_view what) {
  std::vector<std::optional<int32_t>> result = by_group(settings, counts, what);
  KVFERRY_REQUIRE(result.size() == 1 || counts.index() == 1 || result[0] == 0,
                  "with several groups, {} must be given by group", what);
  return result;
}

std::string in_group(const Settings& settings, size_t group) {
  if (settings.caches.size() == 1) return "";
  return " in group " + quote(settings.node.hello.shard.groups[group].name);
}

void check_request_id(std::string_view request) {
  KVFERRY_REQUIRE(!request.empty(), "the request id is empty");
  core::check_name("the request id", request);
}

core::Duration checked_timeout(Seconds timeout) {
  KVFERRY_REQUIRE(timeout.count() > 0, "timeout is {:g} s; it must be more than 0",
                  timeout.count());
  return checked_duration("timeout", timeout);
}

}  // namespace kvferry::engine
