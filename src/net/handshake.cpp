#include "net/handshake.h"

#include <fmt/core.h>

namespace kvferry::net {

Handshake::Step Handshake::take(std::span<const uint8_t> received) {
  if (keys_.empty()) {
    keyring_->refresh();
    keys_ = keyring_->keys();
  }
  Step step;
  try {
    if (!tls_) tls_ = std::make_shared<Tls>(keys_, side_);
    if (!received.empty()) tls_->receive(received, step.plain);
  } catch (const TlsError& error) {
    step.refusal =
        fmt::format("the tokens differ (TLS: {}); give every node and the coordinator the same one",
                    error.what());
    step.retries = side_ == Tls::Side::kClient ? keys_.size() > 1 : tls_ && tls_->expects_retry();
  }
  std::vector<uint8_t> nothing;
  if (tls_) tls_->send(nothing, step.out);
  if (step.refusal) {
    keys_.erase(keys_.begin());
    tls_.reset();
  } else if (tls_->established()) {
    step.tls = std::move(tls_);
  }
  return step;
}

}  // namespace kvferry::net
