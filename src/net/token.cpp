#include "net/token.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <system_error>

#include "base/limits.h"
#include "base/log.h"
#include "base/require.h"
#include "base/text.h"
#include "net/keyring.h"

namespace kvferry::net {
namespace {

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

int Key::count_tokens() const { return tls ? static_cast<int>(tls->keys().size()) : 0; }

Key find_key(const std::string& token, bool insecure, const std::string& token_file) {
  KVFERRY_REQUIRE(token.empty() || token_file.empty(), "give token or token_file, not both");
  const bool given = !token.empty() || !token_file.empty();
  const std::string found = given ? token : variable("KVFERRY_TOKEN");
  KVFERRY_REQUIRE(found.size() <= kMaxNameBytes, "the token is {} bytes long; the limit is {}",
                  found.size(), kMaxNameBytes);
  if (!found.empty()) return {std::make_shared<Keyring>(std::vector{found}), insecure};
  const std::string path = given ? token_file : variable("KVFERRY_TOKEN_FILE");
  if (path.empty()) return {nullptr, insecure};
  return {std::make_shared<Keyring>(read_token_file(path), path), insecure};
}

std::vector<std::string> read_token_file(const std::string& path) {
  const std::string name = "the token file " + quote(path);
  std::string text(2 * kMaxFileTokens * kMaxNameBytes, '\0');
  std::ifstream file(path, std::ios::binary);
  if (file) file.read(text.data(), std::ssize(text));
  KVFERRY_REQUIRE(file.is_open() && !file.bad(), "cannot read {}: {}", name,
                  std::generic_category().message(errno));
  KVFERRY_REQUIRE(file.eof(), "{} is too large to hold only tokens", name);
  text.resize(file.gcount());

  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  KVFERRY_REQUIRE(text.find('\0') == std::string::npos, "{} is UTF-16 or binary; save it as UTF-8",
                  name);
  std::vector<std::string> tokens;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    constexpr const char* kBlank = " \t\r";
    line.erase(line.find_last_not_of(kBlank) + 1);
    line.erase(0, line.find_first_not_of(kBlank));
    KVFERRY_REQUIRE(printable(line) == line, "{} holds control characters or is not UTF-8", name);
    KVFERRY_REQUIRE(line.size() <= kMaxNameBytes, "{} has a line of {} bytes; the limit is {}",
                    name, line.size(), kMaxNameBytes);
    if (!line.empty() && std::ranges::count(tokens, line) == 0) tokens.push_back(line);
  }
  KVFERRY_REQUIRE(!tokens.empty(), "{} is empty", name);
  KVFERRY_REQUIRE(tokens.size() <= kMaxFileTokens, "{} has {} tokens; the limit is {}", name,
                  tokens.size(), kMaxFileTokens);
  // Anyone could guess a comment, or a token that was meant to be struck out.
  const auto is_comment = [](const std::string& line) { return line.starts_with('#'); };
  KVFERRY_REQUIRE(
      std::ranges::none_of(tokens, is_comment),
      "{} has a line that begins with #; each line is a token, so it can have no comment", name);
  return tokens;
}

Address choose_listen_address(const Address& given, const Key& key) {
  Address resolved;
  try {
    resolved = given.resolved();
  } catch (const std::invalid_argument& error) {
    // A pod's name resolves only once the pod is ready.
    if (!key.tls) throw;
    log::warn("{}; listening on every interface, under that name", error.what());
    return {"0.0.0.0", given.port};
  }
  KVFERRY_REQUIRE(resolved.is_loopback() || key.tls || key.any_user,
                  "listening on {} would let anyone on that network read and write caches; set a "
                  "token (or KVFERRY_TOKEN) on every node, or opt out with insecure",
                  resolved.to_string());
  return resolved;
}

}  // namespace kvferry::net
