#include "net/token_watch.h"

#include <algorithm>
#include <utility>

namespace kvferry::net {

std::optional<core::Proof> TokenWatch::take_proof() {
  if (const uint64_t edition = keyring_->edition(); std::exchange(proved_, edition) == edition)
    return std::nullopt;
  const TlsKeys keys = keyring_->keys();
  if (!has_proved_ && keys == TlsKeys{tls_->key()}) return std::nullopt;
  has_proved_ = true;
  core::Proof proof;
  const std::string challenge = tls_->challenge_for(side_);
  for (const auto& key : keys) proof.digests.push_back(key->digest(challenge));
  return proof;
}

void TokenWatch::on_proof(core::Proof proof) {
  follow_own_tokens();
  theirs_ = std::move(proof);
  judge(core::Time::clock::now());
}

bool TokenWatch::admits() {
  follow_own_tokens();
  return !deadline_ || core::Time::clock::now() < *deadline_;
}

/// A quiet link learns of a change late, and gains no time by that.
void TokenWatch::follow_own_tokens() {
  if (const uint64_t edition = keyring_->edition(); std::exchange(judged_, edition) != edition)
    judge(keyring_->changed_at());
}

void TokenWatch::judge(core::Time changed_at) {
  if (has_common_token()) {
    deadline_.reset();
  } else if (!deadline_) {
    deadline_ = changed_at + kGrace;
  }
}

bool TokenWatch::has_common_token() const {
  const TlsKeys keys = keyring_->keys();
  if (!theirs_ && std::ranges::count(keys, tls_->key()) > 0) return true;
  const std::string challenge =
      tls_->challenge_for(side_ == Tls::Side::kClient ? Tls::Side::kServer : Tls::Side::kClient);
  const std::vector<std::string> digests =
      theirs_ ? theirs_->digests : std::vector{tls_->key()->digest(challenge)};
  return std::ranges::any_of(keys, [&](const auto& key) {
    return std::ranges::count(digests, key->digest(challenge)) > 0;
  });
}

}  // namespace kvferry::net
