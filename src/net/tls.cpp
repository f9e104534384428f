#include "net/tls.h"

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "base/limits.h"

namespace kvferry::net {
namespace {

/// A control link's goes on with a nonce, and then each key's digest of all that.
constexpr std::string_view kIdentity = "kvferry";
constexpr size_t kNonceBytes = 16;
constexpr size_t kDigestBytes = 16;
// Slows down guessing a weak token from a recorded handshake, at a few milliseconds per start.
constexpr int kKeyRounds = 20'000;

const unsigned char* bytes_of(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

const std::vector<uint8_t>& own_key_of(SSL* ssl) {
  return *static_cast<const std::vector<uint8_t>*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl)));
}

SSL_SESSION* make_session(SSL* ssl, const std::vector<uint8_t>& key) {
  constexpr std::array<unsigned char, 2> kAes128GcmSha256{0x13, 0x01};
  const SSL_CIPHER* const cipher = SSL_CIPHER_find(ssl, kAes128GcmSha256.data());
  std::unique_ptr<SSL_SESSION, decltype(&SSL_SESSION_free)> session(SSL_SESSION_new(),
                                                                    &SSL_SESSION_free);
  const bool made = session && cipher != nullptr &&
                    SSL_SESSION_set1_master_key(session.get(), key.data(), key.size()) == 1 &&
                    SSL_SESSION_set_cipher(session.get(), cipher) == 1 &&
                    SSL_SESSION_set_protocol_version(session.get(), TLS1_3_VERSION) == 1;
  return made ? session.release() : nullptr;
}

std::vector<uint8_t> stretch(const std::string& token) {
  std::vector<uint8_t> key(TlsKey::kBytes);
  if (PKCS5_PBKDF2_HMAC(token.data(), static_cast<int>(token.size()), bytes_of(kIdentity),
                        kIdentity.size(), kKeyRounds, EVP_sha256(), TlsKey::kBytes,
                        key.data()) != 1) {
    throw_last_error();
  }
  return key;
}

}  // namespace

void throw_last_error() {
  const char* const reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  throw TlsError(reason != nullptr ? reason : "TLS failed");
}

TlsKey::TlsKey(const std::string& token) : TlsKey(stretch(token)) {}

TlsKey::TlsKey(std::vector<uint8_t> key)
    : key_(std::move(key)), context_(SSL_CTX_new(TLS_method()), &SSL_CTX_free) {
  SSL_CTX* const context = context_.get();
  if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") != 1 ||
      SSL_CTX_set_num_tickets(context, 0) != 1 || SSL_CTX_set_app_data(context, &key_) != 1) {
    throw_last_error();
  }
  SSL_CTX_set_psk_use_session_callback(
      context, [](SSL* ssl, const EVP_MD*, const unsigned char** bytes, size_t* length,
                  SSL_SESSION** session) {
        std::string_view identity;
        const int result = Tls::offer_key(ssl, identity, session);
        *bytes = bytes_of(identity);
        *length = identity.size();
        return result;
      });
  SSL_CTX_set_psk_find_session_callback(
      context, [](SSL* ssl, const unsigned char* bytes, size_t length, SSL_SESSION** session) {
        return Tls::find_key(ssl, {reinterpret_cast<const char*>(bytes), length}, session);
      });
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
}

TlsKey::~TlsKey() { OPENSSL_cleanse(key_.data(), key_.size()); }

TlsKey::Session TlsKey::start_session(Side side) const {
  Session session(SSL_new(context_.get()), &SSL_free);
  if (!session) throw_last_error();
  if (side == Side::kServer) {
    SSL_set_accept_state(session.get());  // without a certificate, it can only finish with the key
  } else {
    // No certificate is trusted, so a server that shows one in place of the key is turned down.
    SSL_set_verify(session.get(), SSL_VERIFY_PEER, nullptr);
    SSL_set_connect_state(session.get());
  }
  return session;
}

std::string TlsKey::digest(std::string_view text) const {
  std::array<unsigned char, EVP_MAX_MD_SIZE> mac{};
  if (HMAC(EVP_sha256(), key_.data(), static_cast<int>(key_.size()), bytes_of(text), text.size(),
           mac.data(), nullptr) == nullptr) {
    throw_last_error();
  }
  return {mac.begin(), mac.begin() + kDigestBytes};
}

Tls::Tls(TlsKeys keys, Side side)
    : keys_(std::move(keys)), key_(keys_.front()), session_(key_->start_session(side)) {
  SSL* const ssl = session_.get();
  SSL_set_bio(ssl, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  if (SSL_get_rbio(ssl) == nullptr || SSL_get_wbio(ssl) == nullptr ||
      SSL_set_app_data(ssl, this) != 1) {
    throw_last_error();
  }
  if (side == Side::kServer) return;

  std::array<unsigned char, kNonceBytes> nonce{};
  if (RAND_bytes(nonce.data(), nonce.size()) != 1) throw_last_error();
  const std::string start = std::string(kIdentity).append(nonce.begin(), nonce.end());
  identity_ = start;
  for (const auto& key : keys_) identity_ += key->digest(start);
  if (SSL_get_error(ssl, SSL_do_handshake(ssl)) != SSL_ERROR_WANT_READ) throw_last_error();
}

int Tls::offer_key(SSL* ssl, std::string_view& identity, SSL_SESSION** session) {
  const auto* const self = static_cast<const Tls*>(SSL_get_app_data(ssl));
  identity = self != nullptr ? std::string_view(self->identity_) : kIdentity;
  *session = make_session(ssl, own_key_of(ssl));
  return *session != nullptr ? 1 : 0;
}

int Tls::find_key(SSL* ssl, std::string_view identity, SSL_SESSION** session) {
  auto* const self = static_cast<Tls*>(SSL_get_app_data(ssl));
  try {
    *session =
        make_session(ssl, self != nullptr ? self->choose_key(identity)->key_ : own_key_of(ssl));
  } catch (const std::exception&) {
    *session = nullptr;
  }
  return *session != nullptr ? 1 : 0;
}

/// The names only choose. If the client lacks the key, or none fits, the handshake itself fails.
const TlsKey* Tls::choose_key(std::string_view identity) {
  const std::string_view start = identity.substr(0, kIdentity.size() + kNonceBytes);
  const std::string_view names = identity.substr(start.size(), kMaxFileTokens * kDigestBytes);
  for (const auto& key : keys_) {
    const size_t place = names.find(key->digest(start));
    if (place == 0) key_ = key;
    if (place != std::string_view::npos) expects_retry_ = place > 0;
    if (place == 0) break;
  }
  return key_.get();
}

bool Tls::established() const { return SSL_is_init_finished(session_.get()) == 1; }

std::string Tls::challenge_for(Side prover) const {
  const std::string_view label = prover == Side::kClient ? "EXPORTER-kvferry client's tokens"
                                                         : "EXPORTER-kvferry server's tokens";
  std::array<unsigned char, TlsKey::kBytes> bytes{};
  if (SSL_export_keying_material(session_.get(), bytes.data(), bytes.size(), label.data(),
                                 label.size(), nullptr, 0, 0) != 1) {
    throw_last_error();
  }
  return {bytes.begin(), bytes.end()};
}

void Tls::receive(std::span<const uint8_t> received, std::vector<uint8_t>& plain) {
  SSL* const ssl = session_.get();
  ERR_clear_error();
  size_t count = 0;
  if (BIO_write_ex(SSL_get_rbio(ssl), received.data(), received.size(), &count) != 1)
    throw_last_error();
  std::array<uint8_t, SSL3_RT_MAX_PLAIN_LENGTH> record;  // NOLINT(*-member-init): only written to
  while (SSL_read_ex(ssl, record.data(), record.size(), &count) == 1) {
    plain.insert(plain.end(), record.begin(), record.begin() + count);
  }
  if (SSL_get_error(ssl, 0) != SSL_ERROR_WANT_READ) throw_last_error();
}

void Tls::send(std::vector<uint8_t>& plain, std::vector<uint8_t>& out) {
  SSL* const ssl = session_.get();
  size_t count = 0;
  // A memory BIO takes everything, so a write only fails on a session that `receive` has given up.
  if (!plain.empty() && SSL_is_init_finished(ssl) == 1 &&
      SSL_write_ex(ssl, plain.data(), plain.size(), &count) == 1) {
    plain.clear();
  }
  BIO* const pending = SSL_get_wbio(ssl);
  const size_t start = out.size();
  out.resize(start + BIO_ctrl_pending(pending));
  if (out.size() > start && BIO_read_ex(pending, &out[start], out.size() - start, &count) != 1) {
    out.resize(start);
  }
}

}  // namespace kvferry::net
