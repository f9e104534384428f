#pragma once

#include <string>

#include "link/conversation.h"

namespace kvferry::link {

/// What the listening side prints first: its ports, and the command that reaches it at `address`.
/// `token_file` is empty if the token did not come from the command line.
std::string invitation(const Meeting& meeting, const net::Address& address,
                       const std::string& token_file);

}  // namespace kvferry::link
