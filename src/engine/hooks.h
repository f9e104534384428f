#pragma once

#include <functional>

#include "engine/engine.h"
#include "kvferry/node.h"

// What the Python binding and the tests need of an engine, and the public API does not give.

namespace kvferry::engine {

struct Access {
  /// Only the half or halves that `role` names may be used.
  static Node node(core::Role role, const CacheGroups& caches, const Options& options,
                   const Tap& tap = {}) {
    return Node(Engine::start(role, caches, options, tap));
  }
  static Engine& engine_of(const Sender& node) { return *node.engine_; }
  static TransferState& state_of(const Transfer& transfer) { return *transfer.shared_; }
};

/// `call` may run on the node's thread, so it must neither block nor throw.
inline void when_ended(const Transfer& transfer, std::function<void()> call) {
  if (transfer.state() != State::kPending) return call();
  Access::state_of(transfer).when_ended(std::move(call));
}

}  // namespace kvferry::engine
