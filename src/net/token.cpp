#include "net/token.h"

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <system_error>

#include "base/limits.h"
#include "base/log.h"
#include "base/require.h"
#include "base/text.h"
#include "net/tls.h"

namespace kvferry::net {
namespace {

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

Key find_key(const std::string& token, bool insecure) {
  std::string found = token.empty() ? variable("KVFERRY_TOKEN") : token;
  if (const std::string path = variable("KVFERRY_TOKEN_FILE"); found.empty() && !path.empty()) {
    found = read_token_file(path);
  }
  KVFERRY_REQUIRE(found.size() <= kMaxNameBytes, "the token is {} bytes long; the limit is {}",
                  found.size(), kMaxNameBytes);
  return {found.empty() ? nullptr : std::make_shared<const TlsKey>(found), insecure};
}

std::string read_token_file(const std::string& path) {
  const std::string name = "the token file " + quote(path);
  std::string text(4 * kMaxNameBytes, '\0');
  std::ifstream file(path, std::ios::binary);
  if (file) file.read(text.data(), std::ssize(text));
  KVFERRY_REQUIRE(file.is_open() && !file.bad(), "cannot read {}: {}", name,
                  std::generic_category().message(errno));
  KVFERRY_REQUIRE(file.eof(), "{} is too large to be a token", name);
  text.resize(file.gcount());

  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  KVFERRY_REQUIRE(text.find('\0') == std::string::npos, "{} is UTF-16 or binary; save it as UTF-8",
                  name);
  constexpr const char* kBlank = " \t\r\n";
  text.erase(text.find_last_not_of(kBlank) + 1);
  text.erase(0, text.find_first_not_of(kBlank));
  KVFERRY_REQUIRE(!text.empty(), "{} is empty", name);
  KVFERRY_REQUIRE(text.find_first_of("\r\n") == std::string::npos,
                  "{} has several lines; it must hold the token alone", name);
  KVFERRY_REQUIRE(printable(text) == text, "{} holds control characters or is not UTF-8", name);
  return text;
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
