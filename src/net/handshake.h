#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "net/keyring.h"

namespace kvferry::net {

/// The TLS handshake of one control link, as steps that any thread may take, one at a time. It
/// touches no socket.
class Handshake {
 public:
  struct Step {
    /// Due to the network.
    std::vector<uint8_t> out;
    /// Set once it is over, with what has come behind it.
    std::shared_ptr<Tls> tls;
    std::vector<uint8_t> plain;
    /// Why it has failed, if it has.
    std::optional<std::string> refusal;
    /// The client is to connect again and offer its next token.
    bool retries = false;
  };

  Handshake(std::shared_ptr<Keyring> keyring, Tls::Side side)
      : keyring_(std::move(keyring)), side_(side) {}

  /// A client's first step on each connection takes no bytes.
  Step take(std::span<const uint8_t> received);

 private:
  std::shared_ptr<Keyring> keyring_;
  Tls::Side side_;
  TlsKeys keys_;  // on a client, those that it has yet to try
  std::shared_ptr<Tls> tls_;
};

}  // namespace kvferry::net
