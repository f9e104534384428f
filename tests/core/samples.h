#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/protocol/messages.h"

namespace kvferry::test {

/// Every type of message by name, with no field at its default; then some with their optional
/// fields left out.
std::vector<std::pair<std::string, core::Message>> sample_messages();

}  // namespace kvferry::test
