#pragma once

#include <memory>
#include <optional>

#include "core/protocol/messages.h"
#include "net/keyring.h"

namespace kvferry::net {

/// Whether the two ends of an established link still have a token in common, as their files change.
/// Each proves all of its own before its first message after a change. It belongs to the link's
/// thread, and costs nothing while neither end has had more than the token of the handshake.
class TokenWatch {
 public:
  /// How long a link outlives its last common token: both ends may have to read their files.
  static constexpr auto kGrace = 3 * Keyring::kReadInterval;

  TokenWatch(std::shared_ptr<const Keyring> keyring, std::shared_ptr<const Tls> tls, Tls::Side side)
      : keyring_(std::move(keyring)), tls_(std::move(tls)), side_(side) {}

  /// What must go before the next message, if anything.
  std::optional<core::Proof> take_proof();
  void on_proof(core::Proof proof);
  /// Asked for each other message that comes.
  bool admits();

 private:
  void follow_own_tokens();
  void judge(core::Time changed_at);
  bool has_common_token() const;

  std::shared_ptr<const Keyring> keyring_;
  std::shared_ptr<const Tls> tls_;
  Tls::Side side_;
  std::optional<core::Proof> theirs_;
  bool has_proved_ = false;
  // Editions of the keyring.
  uint64_t proved_ = 0;
  uint64_t judged_ = 0;
  std::optional<core::Time> deadline_;
};

}  // namespace kvferry::net
