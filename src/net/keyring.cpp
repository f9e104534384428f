#include "net/keyring.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "base/thread.h"
#include "net/token.h"

namespace kvferry::net {

Keyring::Keyring(const std::vector<std::string>& tokens, const std::string& file) {
  adopt(tokens);
  if (std::error_code error; !std::filesystem::is_regular_file(file, error)) return;
  // Links in it stay unresolved: Kubernetes changes a secret by pointing one elsewhere.
  file_ = std::filesystem::absolute(file);
  reader_ = start_thread("kvferry tokens", [this] {
    for (std::unique_lock lock(mutex_);
         !stopped_.wait_for(lock, kReadInterval, [this] { return stopping_; }); lock.lock()) {
      lock.unlock();
      try {
        refresh();
      } catch (const std::bad_alloc&) {  // NOLINT(*-empty-catch): it is tried again
      }
    }
  });
}

Keyring::~Keyring() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stopped_.notify_one();
  if (reader_.joinable()) reader_.join();
}

TlsKeys Keyring::keys() const {
  const std::lock_guard lock(mutex_);
  return keys_;
}

core::Time Keyring::changed_at() const {
  const std::lock_guard lock(mutex_);
  return changed_at_;
}

void Keyring::refresh() {
  if (file_.empty()) return;
  const std::lock_guard lock(refreshing_);
  std::string trouble;
  try {
    if (const std::vector<std::string> tokens = read_token_file(file_); tokens != tokens_) {
      adopt(tokens);
      log::info("the token file {} has changed; tokens in it: {}", quote(file_), tokens.size());
    }
  } catch (const std::invalid_argument& error) {
    trouble = error.what();
  } catch (const TlsError& error) {
    trouble = error.what();
  }
  if (std::exchange(trouble_, trouble) != trouble && !trouble.empty())
    log::warn("{}; the tokens that it held before stay in use", trouble);
}

void Keyring::adopt(const std::vector<std::string>& tokens) {
  const TlsKeys before = keys();
  TlsKeys after;
  for (const std::string& token : tokens) {
    const auto known = std::ranges::find(tokens_, token);
    after.push_back(known != tokens_.end() ? before[known - tokens_.begin()]
                                           : std::make_shared<const TlsKey>(token));
  }
  tokens_ = tokens;
  const std::lock_guard lock(mutex_);
  keys_ = std::move(after);
  changed_at_ = core::Time::clock::now();
  edition_.fetch_add(1, std::memory_order_release);
}

}  // namespace kvferry::net
