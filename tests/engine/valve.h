#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "transport/transports.h"

namespace kvferry::test {

/// Stands between a real node and its real channels, and meddles with what they report. It outlives
/// the node.
class Valve {
 public:
  /// Runs on the node's thread for each whole chunk, numbered from 1, before the node hears of it.
  using Meddle = std::function<void(int number, core::Carried& carried)>;

  explicit Valve(Meddle meddle = {}) : meddle_(std::move(meddle)) {}

  transport::Tap tap();

  /// Changes each signal on its way to the peer. Call it before the node starts.
  void rewrite_signals(std::function<void(std::string&)> rewrite) { rewrite_ = std::move(rewrite); }

  /// Keeps the node from hearing of the chunks from this number on, until `release`.
  void hold_from(int number) { hold_from_ = number; }
  void release() { hold_from_ = INT32_MAX; }
  int held() const { return held_; }
  int passed() const { return passed_; }

  /// Stops the node's thread, as SIGSTOP would, when it comes to the chunk of this number.
  void freeze_at(int number) { freeze_at_ = number; }
  void thaw() { freeze_at_ = INT32_MAX; }
  bool frozen() const { return frozen_; }

  /// The next channel that is polled reports a fault.
  void break_channel() { breaks_ = true; }

 private:
  class Channel;
  class Transport;

  Meddle meddle_;
  std::function<void(std::string&)> rewrite_;
  std::atomic<int> hold_from_ = INT32_MAX;
  std::atomic<int> freeze_at_ = INT32_MAX;
  std::atomic<int> held_ = 0;
  std::atomic<int> passed_ = 0;
  std::atomic<bool> frozen_ = false;
  std::atomic<bool> breaks_ = false;
};

}  // namespace kvferry::test
