#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace kvferry {

/// `text` made safe for a terminal or a log line: control characters, bidirectional overrides and
/// bytes that are not UTF-8 become \xNN. Applying it twice changes nothing more.
std::string printable(std::string_view text);

/// A user's text in double quotes, printable, with its own quotes and backslashes escaped.
std::string quote(std::string_view text);

/// Sorted runs such as "3-7, 12", ending in "and 40 more" after `max_runs` of them.
std::string format_runs(std::span<const int32_t> numbers, size_t max_runs);

}  // namespace kvferry
