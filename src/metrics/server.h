#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "core/types.h"

namespace kvferry::metrics {

/// Serves /metrics and /healthz over HTTP. It has a thread of its own, so that it still answers
/// when the loop that it watches has stalled.
class Server {
 public:
  /// The watched loop calls `beat` at least this often.
  static constexpr std::chrono::seconds kBeatTime{1};

  /// `page` runs on the server's thread. Throws std::invalid_argument for a malformed address, and
  /// std::runtime_error if it cannot listen.
  Server(const std::string& address, std::function<std::string()> page);
  ~Server();
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  void beat(core::Time now) { last_beat_.store(now, std::memory_order_relaxed); }

 private:
  class Http;

  std::string answer(std::string_view request) const;

  std::function<std::string()> page_;
  std::atomic<core::Time> last_beat_;
  std::unique_ptr<Http> http_;
  std::thread thread_;
};

}  // namespace kvferry::metrics
