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
  /// There are two instances a side, or one of two ranks if either of these is 2.
  int tp_size = 1;
  int cp_size = 1;
  /// The last decode instance holds FP8.
  bool converts = false;
  /// With checksums and compression.
  bool coded = false;
  int64_t head_bytes = 64;
  Seconds lease{0.5};
  Network::Kind network = Network::Kind::kNamespacesIfPossible;
  /// Prints every round, and every failure that no fault explains.
  bool verbose = false;

  int ranks() const { return tp_size * cp_size; }
};

/// Runs two prefill nodes, two decode nodes and a coordinator through faults, and prints what came
/// of it. Throws std::runtime_error at the first wrong byte, leak or hang.
///
/// The seed fixes the faults, and each request's size and cancel. The interleaving is the
/// machine's.
void run_chaos(const ChaosSettings& settings);

}  // namespace kvferry::test
