#pragma once

#include <array>
#include <cstdint>

#include "bench/pool.h"
#include "link/conversation.h"
#include "link/messages.h"

namespace kvferry::link {

/// Enough for the first round of a rate, and for the requests of a latency.
inline constexpr int64_t kLeastPoolBytes = int64_t{32} << 20;

bench::Pool make_pool(Device device, int64_t bytes);

/// Tries the transport that `subject` names, in both directions. The other side makes the same
/// call with a pool of the same size, and gets the same findings. Throws Abandoned.
std::array<Finding, 2> try_transport(Conversation& conversation, bench::Pool& pool,
                                     const Agenda& agenda, const Finding& subject);

}  // namespace kvferry::link
