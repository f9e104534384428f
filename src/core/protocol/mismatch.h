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

/// Set unless a sender with so many tokens in that group can serve the receiver.
std::optional<Failure> find_count_mismatch(const Shard& sender, const Shard& receiver,
                                           const Want& want, int64_t sent);

/// Set unless a standing offer of that length holds what a fetch wants.
std::optional<Failure> find_prefix_mismatch(const Shard& sender, const std::vector<Want>& offered,
                                            const Shard& receiver, const std::vector<Want>& wants);

/// Set if the node that sent `hello` speaks another version than this build.
std::optional<Failure> find_version_mismatch(const Hello& hello);

/// Set if two ranks of one instance do not split the model alike.
std::optional<Failure> find_rank_mismatch(const Shard& a, const Shard& b);

}  // namespace kvferry::core
