#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <thread>

#include "transport/signals.h"
#include "transport/ucx/context.h"
#include "transport/ucx/ports.h"
#include "transport/ucx/scout.h"

namespace kvferry::transport {

/// A sender's worker on one rail. The NIC answers reads by itself, so all that is left is to accept
/// peers and to forget dead ones, which a thread of this object's does.
class RailServer {
 public:
  RailServer(const UcxContext& context, Device device);
  ~RailServer();
  RailServer(const RailServer&) = delete;
  RailServer& operator=(const RailServer&) = delete;

  const std::vector<uint8_t>& address() const { return address_; }

 private:
  void serve(int descriptor);

  const UcxLibrary& ucx_;
  UcxOwned<ucp_worker_h> worker_;
  std::vector<uint8_t> address_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

/// A receiver's worker on one rail, which all its peers share. Once made, it belongs to the node's
/// thread.
class RailReader {
 public:
  explicit RailReader(const UcxContext& context);

  ucp_worker_h worker() const { return worker_.get(); }
  /// Where the reads that prove a connection land. It outlives them all, and nobody looks at it.
  /// It takes a packet of the largest size, because a fabric whose MTUs differ passes small ones.
  std::span<std::byte> scratch() { return scratch_; }

  /// Has `wake` called whenever a request may have ended, until it is removed.
  void add_waiter(const std::function<void()>& wake) { waiters_.insert(&wake); }
  void remove_waiter(const std::function<void()>& wake) { waiters_.erase(&wake); }
  Activity poll(net::EventLoop& loop);

 private:
  void wake_waiters() const;
  void on_readable(net::EventLoop& loop);

  const UcxLibrary& ucx_;
  std::array<std::byte, 4096> scratch_{};
  UcxOwned<ucp_worker_h> worker_;
  int descriptor_ = -1;
  std::optional<net::Watch> watch_;
  std::set<const std::function<void()>*> waiters_;
};

/// One RDMA port as a node uses it. UCX gives up a whole endpoint when one of its NICs fails, so
/// each port has a context of its own.
class Rail {
 public:
  /// Throws std::runtime_error.
  Rail(const NodeResources& node, const RdmaPort& port);

  const std::string& port() const { return port_; }
  const UcxContext& context() const { return context_; }
  /// Whether the NIC has registered that staging.
  bool reaches(core::Staging staging) const { return !keys_[staging].empty(); }
  /// Why it has not registered the node's GPU staging.
  const std::string& gpu_shortfall() const { return gpu_shortfall_; }

  /// On a node that sends.
  signal::UcxRailT describe() const;
  /// On a node that receives.
  RailReader& reader() { return reader_.value(); }
  /// Null on InfiniBand, whose addresses need no looking up.
  RailScout* scout() { return scout_ ? &*scout_ : nullptr; }

 private:
  const NodeResources& node_;
  std::string port_;
  UcxContext context_;
  core::ByStaging<std::vector<uint8_t>> keys_;
  std::string gpu_shortfall_;
  std::optional<RailServer> server_;
  std::optional<RailReader> reader_;
  std::optional<RailScout> scout_;
};

}  // namespace kvferry::transport
