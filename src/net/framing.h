#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "core/protocol/messages.h"
#include "net/token.h"
#include "net/token_watch.h"

namespace kvferry::net {

/// Turns messages into the bytes of a control link and back. It touches no socket.
class Framing {
 public:
  Framing(const Key& key, Tls::Side side);

  /// With a token, nothing is drained before this: a Handshake's end, and what came behind it.
  void secure(std::shared_ptr<Tls> tls, std::vector<uint8_t> plain);

  void put(const core::Message& message);
  /// Appends some of what is due to the network, and nothing only if nothing is.
  void drain(std::vector<uint8_t>& out);

  // These throw TransferError: kRefused if the ends do not share a token, else kProtocol. What the
  // other end should hear of it is then ready for `drain`.
  /// For all that comes, before a Handshake or `feed` has it.
  void check_greeting(std::span<const uint8_t> received);
  void feed(std::span<const uint8_t> received);
  std::optional<core::Message> next(size_t max_message_bytes);

 private:
  std::optional<core::Message> decode_next(size_t max_message_bytes);

  std::shared_ptr<Keyring> keyring_;  // null for a link in the clear
  std::shared_ptr<Tls> tls_;
  std::optional<TokenWatch> watch_;
  Tls::Side side_;
  bool greeted_ = false;
  std::vector<uint8_t> unsent_;
  std::deque<core::Message> backlog_;
  std::vector<uint8_t> received_;
  size_t consumed_ = 0;
};

}  // namespace kvferry::net
