#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "core/types.h"
#include "net/tls.h"

namespace kvferry::net {

/// The tokens that one end has, as keys. Those of a regular file follow it, on a thread of their
/// own. Safe to use from any thread.
class Keyring {
 public:
  static constexpr std::chrono::seconds kReadInterval{1};

  /// `file` is where the tokens were read, if anywhere.
  explicit Keyring(const std::vector<std::string>& tokens, const std::string& file = {});
  ~Keyring();
  Keyring(const Keyring&) = delete;
  Keyring& operator=(const Keyring&) = delete;

  /// Never empty.
  TlsKeys keys() const;
  /// It rises whenever `keys` change.
  uint64_t edition() const { return edition_.load(std::memory_order_acquire); }
  /// When it last rose.
  core::Time changed_at() const;
  /// Reads the file now, which takes milliseconds for each new token. One that has become unusable
  /// changes nothing, and is logged.
  void refresh();

 private:
  void adopt(const std::vector<std::string>& tokens);

  std::string file_;  // empty unless it can be read again

  std::mutex refreshing_;
  std::vector<std::string> tokens_;
  std::string trouble_;

  mutable std::mutex mutex_;
  TlsKeys keys_;  // one for each of `tokens_`
  std::atomic<uint64_t> edition_ = 0;
  core::Time changed_at_;
  bool stopping_ = false;
  std::condition_variable stopped_;
  std::thread reader_;
};

}  // namespace kvferry::net
