#pragma once

#include <vector>

#include "core/protocol/node_machine.h"
#include "kvferry/options.h"
#include "net/address.h"
#include "net/token.h"
#include "transport/transports.h"

namespace kvferry::engine {

/// A node's options and caches, checked, with all that was left to choose chosen.
struct Settings {
  /// Throws std::invalid_argument, naming the option.
  Settings(core::Role role, CacheGroups groups, const Options& options);

  bool sends() const { return core::plays(node.hello.shard.role, core::Role::kSender); }
  /// By the shard's numbering of groups.
  const KvCache& cache(size_t group) const {
    return caches.at(node.hello.shard.groups[group].name);
  }

  CacheGroups caches;
  /// The GPU of those caches that are on one, or the host.
  Device device;
  /// Complete but for a sender's address, which takes a listener.
  core::NodeConfig node;
  std::vector<transport::TransportKind> transports;
  std::vector<net::Address> coordinators;
  net::Key key;
  /// Numeric, and perhaps a wildcard.
  net::Address listen;
  /// Where peers are to dial instead. Port 0 stands for the listener's.
  std::optional<net::Address> advertise;
  int max_sms = 0;
  std::string metrics;
};

/// The distance between two buffers: a chunk, and room for what packing adds.
constexpr int64_t buffer_bytes(int64_t chunk_bytes) { return chunk_bytes + 4096; }

/// Throws std::invalid_argument, calling it `what`, if it is negative or not a number.
core::Duration checked_duration(std::string_view what, Seconds seconds);

}  // namespace kvferry::engine
