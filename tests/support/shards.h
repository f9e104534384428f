#pragma once

#include <string>

#include "core/cache/shard.h"
#include "support/model.h"

namespace kvferry::test {

/// What a rank would tell others about itself, for tests of the protocol that need no memory.
core::Shard shard_of(const Model& model, const Rank& rank, core::Role role, std::string instance);

}  // namespace kvferry::test
