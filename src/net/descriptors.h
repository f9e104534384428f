#pragma once

#include <cstddef>
#include <string_view>

namespace kvferry::net {

/// Throws std::runtime_error, which names `purpose` and the remedy, unless the process may open so
/// many more files.
void require_descriptors(size_t count, std::string_view purpose);

}  // namespace kvferry::net
