#pragma once

#include <memory>
#include <string>
#include <vector>

#include "net/address.h"

namespace kvferry::net {

class Keyring;

/// Whom a link lets in: those who have one of its tokens, or without any this process's own user.
struct Key {
  /// Null without a token, and links are then not encrypted.
  std::shared_ptr<Keyring> tls;
  /// Without a token, anyone may come.
  bool any_user = false;

  int count_tokens() const;
};

/// The key for `token` or `token_file`, or if both are empty for KVFERRY_TOKEN, or for the file
/// that KVFERRY_TOKEN_FILE names. Throws std::invalid_argument for a file that holds no token.
Key find_key(const std::string& token, bool insecure, const std::string& token_file = {});

/// The tokens in a file: its lines, however the editor saved it. Throws std::invalid_argument.
std::vector<std::string> read_token_file(const std::string& path);

/// Where to listen, as a number. With a token, a name that does not resolve yet means every
/// interface. Throws std::invalid_argument if listening there would let strangers in unasked.
Address choose_listen_address(const Address& given, const Key& key);

}  // namespace kvferry::net
