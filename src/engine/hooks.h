#pragma once

#include <functional>

#include "engine/engine.h"
#include "kvferry/receiver.h"
#include "kvferry/sender.h"

// What the Python binding and the tests need of an engine, and the public API does not give.

namespace kvferry::engine {

struct Access {
  static Sender sender(const CacheGroups& caches, const Options& options, const Tap& tap) {
    return Sender(Engine::start(core::Role::kSender, caches, options, tap));
  }
  static Receiver receiver(const CacheGroups& caches, const Options& options, const Tap& tap) {
    return Receiver(Engine::start(core::Role::kReceiver, caches, options, tap));
  }

  template <typename Node>
  static Engine& engine_of(const Node& node) {
    return *node.engine_;
  }
  static TransferState& state_of(const Transfer& transfer) { return *transfer.shared_; }
};

/// `call` may run on the node's thread, so it must neither block nor throw.
inline void when_ended(const Transfer& transfer, std::function<void()> call) {
  Access::state_of(transfer).when_ended(std::move(call));
}

inline bool still_lends_pools(const Sender& sender) {
  return Access::engine_of(sender).still_lends_pools();
}

}  // namespace kvferry::engine
