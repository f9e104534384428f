#include "bench/trace.h"

#include <fmt/core.h>

#include <cerrno>
#include <fstream>
#include <stdexcept>
#include <system_error>

#include "base/limits.h"
#include "base/text.h"
#include "cli/json.h"

namespace kvferry::bench {
namespace {

constexpr size_t kMaxLineBytes = size_t{1} << 20;

/// The next line, which ends in LF, CRLF or CR, cut short just past the limit.
std::optional<std::string> next_line(std::istream& file) {
  std::string line;
  for (char c = 0; line.size() <= kMaxLineBytes && file.get(c); line += c) {
    if (c == '\r' && file.peek() == '\n') file.ignore();
    if (c == '\r' || c == '\n') return line;
  }
  if (line.empty()) return std::nullopt;
  return line;
}

/// Empty for a blank line.
std::optional<int64_t> request_tokens(std::string_view line) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (line.starts_with("\x1f\x8b")) throw std::invalid_argument("this is gzip; unpack it first");
  if (line.find('\0') != std::string_view::npos) {
    throw std::invalid_argument("it holds zero bytes, as UTF-16 does; save the file as UTF-8");
  }
  if (line.size() > kMaxLineBytes) throw std::invalid_argument("it is longer than 1 MiB");
  if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
  if (line.find_first_not_of(" \t") == std::string_view::npos) return std::nullopt;
  return cli::parse_count(line, "input_length", kMaxTokens);
}

}  // namespace

std::vector<int64_t> read_trace(const std::string& path, std::optional<int64_t> max_requests) {
  std::ifstream file(path, std::ios::binary);
  std::vector<int64_t> lengths;
  for (int64_t number = 1; std::ssize(lengths) != max_requests; ++number) {
    const std::optional<std::string> line = next_line(file);
    if (!file.is_open() || file.bad()) {
      throw std::system_error(errno, std::generic_category(), "cannot read " + quote(path));
    }
    if (!line) break;
    try {
      if (const auto tokens = request_tokens(*line)) lengths.push_back(*tokens);
    } catch (const std::invalid_argument& error) {
      throw std::runtime_error(fmt::format("{}, line {}: {}", quote(path), number, error.what()));
    }
  }
  if (lengths.empty()) throw std::runtime_error(quote(path) + " holds no requests");
  return lengths;
}

}  // namespace kvferry::bench
