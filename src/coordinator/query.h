#pragma once

#include <optional>
#include <string>

#include "core/status.h"
#include "kvferry/options.h"

namespace kvferry::coordinator {

/// Asks a coordinator for its table, or for one request of it. Throws std::invalid_argument for a
/// malformed address, and std::runtime_error if no answer comes within `timeout`.
core::Status query_status(const std::string& address, const std::optional<std::string>& request_id,
                          Seconds timeout);

}  // namespace kvferry::coordinator
