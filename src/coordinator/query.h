#pragma once

#include <string>
#include <vector>

#include "core/protocol/messages.h"
#include "kvferry/options.h"
#include "net/token.h"

// What those who are not nodes have to say to a coordinator.

namespace kvferry::coordinator {

/// Asks for the coordinator's table. `addresses` and the token are as in Options. Throws
/// std::invalid_argument for a malformed address, and std::runtime_error if none answers within
/// `timeout`.
core::Status query_status(const std::string& addresses, const core::Query& query, Seconds timeout,
                          const std::string& token = {}, const std::string& token_file = {});

/// Tells earlier leaders of an election that there is a new one. Returns those that may not have
/// heard it within `timeout`. Throws std::system_error if it has no descriptors to try.
std::vector<std::string> depose(const std::vector<std::string>& addresses, const core::Depose& word,
                                const net::Key& key, core::Duration timeout);

}  // namespace kvferry::coordinator
