#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <mutex>
#include <thread>

#include "engine/mailbox.h"
#include "engine/settings.h"
#include "engine/transfer_table.h"
#include "transport/transports.h"

namespace kvferry::engine {

using transport::Tap;

/// Throws std::invalid_argument on any node's thread, which is to say in a callback.
void check_may_wait(std::string_view call);

/// A node as its callers share it: a thread, and the ways to reach it. Safe to use from any thread.
class Engine {
 public:
  static std::shared_ptr<Engine> start(core::Role role, CacheGroups caches, const Options& options,
                                       const Tap& tap = {});

  Engine(Settings settings, const Tap& tap);
  ~Engine() { close(Seconds::zero()); }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  const Settings& settings() const { return settings_; }
  TransferTable& table() {
    check_process();
    return table_;
  }

  /// Throws std::invalid_argument in a forked child, where nothing would answer.
  void check_process() const;

  /// Throws std::invalid_argument if no transfer could start under that id now.
  core::ClaimId next_claim(std::string_view request);
  /// Throws as `next_claim` does, and then nothing has been posted.
  void begin(const std::shared_ptr<TransferState>& transfer, std::vector<Command> commands);
  void post(Command command) { mailbox_.post(std::move(command)); }

  void cancel(std::string_view request);
  void extend(std::string_view request, Seconds duration);
  bool drain(Seconds timeout);
  void close(Seconds drain);
  /// After closing: a receiver was not seen to unmap the caches, so they are kept for good.
  bool still_lends_pools() const { return still_lends_pools_; }

 private:
  void serve(const Tap& tap, std::promise<void> started);
  void keep_caches_for_good();

  const Settings settings_;
  const int process_;
  Mailbox mailbox_;
  TransferTable table_;
  std::atomic<uint64_t> claims_ = 0;
  std::atomic<bool> still_lends_pools_ = false;
  std::mutex joining_;
  std::thread thread_;
};

}  // namespace kvferry::engine
