#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/protocol/messages.h"

namespace kvferry::core {

/// The first field in which the two sides disagree, with both values and what to change.
std::optional<Failure> find_mismatch(const Shard& sender, const Shard& receiver);

Failure token_count_mismatch(const Shard& sender, const Shard& receiver, std::string_view group,
                             int64_t sent, int64_t reserved);

/// Set if the node that sent `hello` speaks another version than this build.
std::optional<Failure> find_version_mismatch(const Hello& hello);

/// Two ranks of one instance whose `tp_size` differs.
Failure tp_size_mismatch(const Shard& a, const Shard& b);

}  // namespace kvferry::core
