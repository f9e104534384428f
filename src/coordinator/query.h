#pragma once

#include <optional>
#include <string>

#include "core/protocol/status.h"
#include "kvferry/options.h"

namespace kvferry::coordinator {

/// Asks for the coordinator's table, or for one request of it. `addresses` and `token` are as in
/// Options. Throws std::invalid_argument for a malformed address, and std::runtime_error if none
/// answers within `timeout`.
core::Status query_status(const std::string& addresses,
                          const std::optional<std::string>& request_id, Seconds timeout,
                          const std::string& token = {});

}  // namespace kvferry::coordinator
