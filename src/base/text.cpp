#include "base/text.h"

#include <fmt/core.h>

#include <algorithm>
#include <vector>

#include "kvferry/transfer.h"

namespace kvferry {

std::string_view to_string(ErrorCode code) {
  switch (code) {
    case ErrorCode::kCancelled: return "cancelled";
    case ErrorCode::kTimeout: return "timeout";
    case ErrorCode::kMismatch: return "mismatch";
    case ErrorCode::kMissing: return "missing";
    case ErrorCode::kDuplicate: return "duplicate";
    case ErrorCode::kPeerLost: return "peer_lost";
    case ErrorCode::kUnreachable: return "unreachable";
    case ErrorCode::kRefused: return "refused";
    case ErrorCode::kTransport: return "transport";
    case ErrorCode::kProtocol: return "protocol";
    case ErrorCode::kCorrupt: return "corrupt";
  }
  return "unknown";
}

std::string_view to_string(State state) {
  switch (state) {
    case State::kPending: return "pending";
    case State::kDone: return "done";
    case State::kFailed: return "failed";
    case State::kCancelled: return "cancelled";
  }
  return "unknown";
}

namespace {

bool is_control(uint32_t code_point) {
  return code_point < 0x20 || (code_point >= 0x7f && code_point < 0xa0) ||
         (code_point >= 0x2028 && code_point <= 0x202e) ||  // line separators, text direction
         (code_point >= 0x2066 && code_point <= 0x2069);
}

/// The length of the harmless UTF-8 character that `text` starts with, or 0.
size_t harmless_prefix(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return is_control(lead) ? 0 : 1;
  if (lead < 0xc0 || lead >= 0xf8) return 0;
  const size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (length > text.size()) return 0;

  uint32_t code_point = lead & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((static_cast<uint8_t>(next) & 0xc0) != 0x80) return 0;
    code_point = code_point << 6 | (static_cast<uint8_t>(next) & 0x3f);
  }
  const uint32_t least = length == 2 ? 0x80 : length == 3 ? 0x800 : 0x10000;
  const bool surrogate = code_point >= 0xd800 && code_point < 0xe000;
  const bool valid = code_point >= least && code_point <= 0x10ffff && !surrogate;
  return valid && !is_control(code_point) ? length : 0;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t length = harmless_prefix(text);
    if (length > 0) {
      result += text.substr(0, length);
    } else {
      result += fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

std::string quote(std::string_view text) {
  std::string escaped = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') escaped += '\\';
    escaped += c;
  }
  return printable(escaped) + '"';
}

std::string format_runs(std::span<const int32_t> numbers, size_t max_runs) {
  std::vector<int32_t> sorted(numbers.begin(), numbers.end());
  std::sort(sorted.begin(), sorted.end());
  sorted.erase(std::unique(sorted.begin(), sorted.end()), sorted.end());

  std::string result;
  for (size_t first = 0, runs = 0; first < sorted.size(); ++runs) {
    if (runs == max_runs) return fmt::format("{} and {} more", result, sorted.size() - first);
    size_t last = first;
    while (last + 1 < sorted.size() && sorted[last + 1] - 1 == sorted[last]) ++last;
    if (runs > 0) result += ", ";
    result += std::to_string(sorted[first]);
    if (last > first) result += fmt::format("-{}", sorted[last]);
    first = last + 1;
  }
  return result;
}

}  // namespace kvferry
