#pragma once

#include <functional>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "transport/ucx/rail.h"

namespace kvferry::transport {

/// A chunk to be read from `offset` in the sender's staging.
struct RdmaRead {
  Chunk chunk;
  int64_t offset = 0;
};

/// From one of a receiver's rails to one of a sender's. It proves itself by a first read. It
/// belongs to the node's thread.
class RdmaConnection {
 public:
  /// `remote` and `wake` outlive it. A failure to connect shows in `failure`.
  RdmaConnection(Rail& rail, const signal::UcxRailT& remote, const std::function<void()>& wake);
  ~RdmaConnection();
  RdmaConnection(const RdmaConnection&) = delete;
  RdmaConnection& operator=(const RdmaConnection&) = delete;

  bool proved() const { return proved_ && !failure_; }
  bool proving() const { return !proved_ && !failure_; }
  const std::optional<std::string>& failure() const { return failure_; }
  /// Such as "rc_mlx5".
  const std::string& transport() const { return transport_; }
  /// Whether both NICs have registered that staging.
  bool carries(core::Staging staging) const { return keys_[staging] != nullptr; }
  size_t reads() const { return reads_.size(); }
  /// Whether UCX may still write to anything on its behalf.
  bool busy() const { return !reads_.empty() || probe_ != nullptr; }

  void read(const RdmaRead& read);
  /// The first reason stays. Its reads then end soon, with no help from the peer.
  void fail(const std::string& reason);
  /// Goes on connecting, and hands over the reads that have ended.
  void reap(const std::function<void(const RdmaRead&, bool whole)>& on_end);

 private:
  struct Running {
    RdmaRead read;
    ucs_status_ptr_t request;
  };

  void connect_when_safe();
  void connect();
  void disconnect();
  /// Frees a request that has ended, and says how it did.
  ucs_status_t settle(ucs_status_ptr_t request);

  Rail& rail_;
  const UcxLibrary& ucx_;
  const signal::UcxRailT& remote_;
  const std::function<void()>& wake_;
  std::shared_ptr<const RailScout::Finding> finding_;
  ucp_ep_h endpoint_ = nullptr;
  core::ByStaging<UcxOwned<ucp_rkey_h>> keys_;
  std::string transport_;
  ucs_status_ptr_t probe_ = nullptr;
  std::list<Running> reads_;
  bool proved_ = false;
  std::optional<std::string> failure_;
};

}  // namespace kvferry::transport
