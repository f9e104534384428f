#pragma once

#include <string>
#include <vector>

#include "core/protocol/actions.h"

namespace kvferry::core {

/// How long a node waits, where its lease is not the measure.
struct Patience {
  /// For a Hello, and for a channel to open and be greeted: a whole fleet may dial a sender that
  /// has just started. Neither is less than a lease.
  Duration greeting = std::chrono::seconds(1);
  Duration opening = std::chrono::seconds(10);
  /// For a greeting while there is another path to try. Not less than half a lease.
  Duration detour = std::chrono::seconds(2);
  /// The least for a channel that moves nothing while another waits for its buffers.
  Duration stall = std::chrono::milliseconds(100);
  /// When closing, for channels to stop and for receivers to unmap this node's pools.
  Duration parting = std::chrono::seconds(3);
};

struct NodeConfig {
  Hello hello;
  ByStaging<int32_t> buffers{};
  /// By group.
  std::vector<int64_t> page_sizes;
  Patience patience = {};
  /// By group and part: the bytes of a token's heads, where a page of host memory holds just those,
  /// token after token. Otherwise 0. May be empty.
  std::vector<std::vector<int64_t>> dense_row_bytes = {};
};

/// What the parts of one NodeMachine share.
struct NodeContext : NodeConfig {
  std::string name = hello.shard.name();
  Time now = {};
  std::vector<Action> actions = {};

  void emit(Action action) { actions.push_back(std::move(action)); }
  Time after(Duration wait) const { return now + std::max(wait, hello.lease); }
};

}  // namespace kvferry::core
