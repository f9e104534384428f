#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

struct ssl_ctx_st;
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

 private:
  std::vector<uint8_t> key_;
  std::unique_ptr<ssl_ctx_st, void (*)(ssl_ctx_st*)> context_;
};

/// One end of a TLS session, as a filter from bytes to bytes. Failures throw TlsError.
class Tls {
 public:
  using Side = TlsKey::Side;

  Tls(std::shared_ptr<const TlsKey> key, Side side);

  /// Takes bytes from the network, and appends to `plain` what they decrypt to.
  void receive(std::span<const uint8_t> received, std::vector<uint8_t>& plain);
  /// Appends to `out` what is due to the network: the handshake, an alert, and once the handshake
  /// is over all of `plain`, which is then cleared. Never throws.
  void send(std::vector<uint8_t>& plain, std::vector<uint8_t>& out);

 private:
  std::shared_ptr<const TlsKey> key_;
  TlsKey::Session session_;
};

}  // namespace kvferry::net
