#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/settings.h"
#include "kvferry/transfer.h"

// Callers name groups; the engine numbers them as its shard does. All of these throw
// std::invalid_argument.

namespace kvferry::engine {

/// A lone cache as a group.
CacheGroups as_groups(const KvCache& cache);

/// Without a name, the only group.
size_t group_number(const Settings& settings, const std::optional<std::string>& name);

/// A lone list as that of the only group.
SlotGroups as_groups(const Settings& settings, Slots slots);
std::vector<Slots> by_group(const Settings& settings, const SlotGroups& slots);

/// Empty for a group that is not named.
std::vector<std::optional<int32_t>> by_group(const Settings& settings, const TokenCounts& counts,
                                             std::string_view what);

/// The same for the length of a prefix, which with several groups is not one figure for all: a
/// recurrent state has one slot, whatever the prompt.
std::vector<std::optional<int32_t>> prefixes_by_group(const Settings& settings,
                                                      const TokenCounts& counts,
                                                      std::string_view what);

/// For messages: " in group NAME", if there are several.
std::string in_group(const Settings& settings, size_t group);

void check_request_id(std::string_view request);
core::Duration checked_timeout(Seconds timeout);

}  // namespace kvferry::engine
