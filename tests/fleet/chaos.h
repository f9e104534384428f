#pragma once

#include <cstdint>

#include "fleet/member.h"

namespace kvferry::test {

struct ChaosSettings {
  uint64_t seed = 1;
  int transfers = 2000;
  /// Each round has a fault or two, and ends with an audit.
  int transfers_per_round = 250;
  Path path;
  /// 1 makes two instances a side; 2 makes one of two ranks.
  int tp_size = 1;
  int64_t head_bytes = 64;
  Seconds lease{0.5};
  Network::Kind network = Network::Kind::kNamespacesIfPossible;
  /// Prints every round, and every failure that no fault explains.
  bool verbose = false;
};

/// Runs two prefill nodes, two decode nodes and a coordinator through faults, and prints what came
/// of it. Throws std::runtime_error at the first wrong byte, leak or hang.
///
/// The seed fixes the faults, and each request's size and cancel. The interleaving is the
/// machine's.
void run_chaos(const ChaosSettings& settings);

}  // namespace kvferry::test
