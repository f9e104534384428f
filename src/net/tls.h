#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

struct ssl_ctx_st;
struct ssl_session_st;
struct ssl_st;

namespace kvferry::net {

class TlsError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Throws TlsError with the reason that OpenSSL has left on this thread.
[[noreturn]] void throw_last_error();

/// A shared token as TLS 1.3 settings: the token is the pre-shared key, mixed with a fresh key
/// exchange, so both ends prove that they have it and no certificate is involved. Immutable.
class TlsKey {
 public:
  enum class Side : uint8_t { kClient, kServer };
  using Session = std::unique_ptr<ssl_st, void (*)(ssl_st*)>;

  explicit TlsKey(const std::string& token);
  /// From `kBytes` random ones.
  explicit TlsKey(std::vector<uint8_t> key);
  ~TlsKey();
  TlsKey(const TlsKey&) = delete;
  TlsKey& operator=(const TlsKey&) = delete;

  static constexpr size_t kBytes = 32;

  /// It has no BIO yet, and this key must outlive it.
  Session start_session(Side side) const;
  /// What only the holders of this key can make of `text`.
  std::string digest(std::string_view text) const;

 private:
  friend class Tls;

  std::vector<uint8_t> key_;
  std::unique_ptr<ssl_ctx_st, void (*)(ssl_ctx_st*)> context_;
};

using TlsKeys = std::vector<std::shared_ptr<const TlsKey>>;

/// One end of a TLS session, as a filter from bytes to bytes. Failures throw TlsError.
///
/// OpenSSL's client offers one key, which here is its first. It also names the others, so that a
/// server can tell a stranger from a client that will be back with another.
class Tls {
 public:
  using Side = TlsKey::Side;

  Tls(TlsKeys keys, Side side);
  Tls(const Tls&) = delete;
  Tls& operator=(const Tls&) = delete;

  /// Takes bytes from the network, and appends to `plain` what they decrypt to.
  void receive(std::span<const uint8_t> received, std::vector<uint8_t>& plain);
  /// Appends to `out` what is due to the network: the handshake, an alert, and once the handshake
  /// is over all of `plain`, which is then cleared. Never throws.
  void send(std::vector<uint8_t>& plain, std::vector<uint8_t>& out);

  bool established() const;
  /// On a server whose handshake has failed: the client has named a key that would do.
  bool expects_retry() const { return expects_retry_; }

  // Once it is established.
  const std::shared_ptr<const TlsKey>& key() const { return key_; }
  /// The same at both ends, and for no other session or side.
  std::string challenge_for(Side prover) const;

 private:
  friend class TlsKey;

  // OpenSSL's callbacks, also for sessions that have no Tls and one key.
  static int offer_key(ssl_st* ssl, std::string_view& identity, ssl_session_st** session);
  static int find_key(ssl_st* ssl, std::string_view identity, ssl_session_st** session);
  const TlsKey* choose_key(std::string_view identity);

  TlsKeys keys_;
  std::shared_ptr<const TlsKey> key_;
  std::string identity_;
  bool expects_retry_ = false;
  TlsKey::Session session_;
};

}  // namespace kvferry::net
