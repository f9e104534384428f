#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "core/protocol/messages.h"
#include "net/tls.h"
#include "net/token.h"

namespace kvferry::net {

/// Turns messages into the bytes of a control link and back. It touches no socket.
class Framing {
 public:
  Framing(const Key& key, Tls::Side side);

  void put(const core::Message& message);
  /// Appends some of what is due to the network, and nothing only if nothing is.
  void drain(std::vector<uint8_t>& out);

  // Both throw TransferError: kRefused if the ends do not share a token, else kProtocol. What the
  // other end should hear of it is then ready for `drain`.
  void feed(std::span<const uint8_t> received);
  std::optional<core::Message> next(size_t max_message_bytes);

 private:
  void check_greeting(std::span<const uint8_t> first);

  std::optional<Tls> tls_;
  Tls::Side side_;
  bool greeted_ = false;
  std::vector<uint8_t> unsent_;
  std::deque<core::Message> backlog_;
  std::vector<uint8_t> received_;
  size_t consumed_ = 0;
};

}  // namespace kvferry::net
