#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace kvferry::bench {

/// The "input_length" of the first `max_requests` lines of a JSON Lines file, or of all. Takes a
/// UTF-8 byte-order mark, any line ending and blank lines. Throws std::runtime_error, with the
/// line's number, for anything else.
std::vector<int64_t> read_trace(const std::string& path, std::optional<int64_t> max_requests);

}  // namespace kvferry::bench
