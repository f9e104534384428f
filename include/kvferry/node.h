#pragma once

#include <memory>
#include <vector>

#include "kvferry/receiver.h"
#include "kvferry/sender.h"

namespace kvferry {

/// A rank that both sends and receives, with one thread, one set of staging, one port and one link
/// to each peer. It is a Sender and a Receiver, and closing either closes both.
class KVFERRY_API Node : public Sender, public Receiver {
 public:
  struct Ended {
    std::vector<Outgoing> outgoing;
    std::vector<Incoming> incoming;
  };

  Node(const KvCache& cache, const Options& options);
  Node(const CacheGroups& caches, const Options& options);

  /// The polls of both halves.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  Ended poll() { return {Sender::poll(), Receiver::poll()}; }

  using Sender::cancel;
  using Sender::close;
  /// One for both halves.
  using Sender::descriptor;
  using Sender::drain;
  using Sender::extend;

 private:
  friend struct engine::Access;
  explicit Node(const std::shared_ptr<engine::Engine>& engine) : Sender(engine), Receiver(engine) {}
};

}  // namespace kvferry
