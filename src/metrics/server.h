#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "core/types.h"

namespace kvferry::metrics {

/// Serves /metrics, /healthz and /readyz over HTTP. It has a thread of its own, so that it still
/// answers when the loop that it watches has stalled.
class Server {
 public:
  /// The watched loop calls `beat` at least this often.
  static constexpr std::chrono::seconds kBeatTime{1};

  using PageSource = std::function<std::string(bool stalled)>;
  /// Why the one that is watched should be given no work, if that is so.
  using Hindrance = std::function<std::optional<std::string>()>;

  /// Both functions run on the server's thread. Throws std::invalid_argument for a malformed
  /// address, and std::runtime_error if it cannot listen.
  Server(const std::string& address, PageSource page, Hindrance hindrance = {});
  ~Server();
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  void beat(core::Time now) { last_beat_.store(now, std::memory_order_relaxed); }

 private:
  class Http;

  core::Duration silence() const { return core::Time::clock::now() - last_beat_.load(); }
  bool is_stalled() const;
  std::string answer(std::string_view request) const;

  PageSource page_;
  Hindrance hindrance_;
  std::atomic<core::Time> last_beat_;
  std::unique_ptr<Http> http_;
  std::thread thread_;
};

}  // namespace kvferry::metrics
