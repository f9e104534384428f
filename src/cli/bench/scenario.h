#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cli/bench/shapes.h"
#include "kvferry/device.h"

namespace kvferry::bench {

/// How one instance keeps its cache. Each rank is a process. `tp` divides the shape's heads, and
/// `pp` its layers.
struct Side {
  int page_size = 1;
  /// A request's pages are drawn at random, not consecutive.
  bool shuffled = true;
  /// HND, not NHD.
  bool heads_first = false;
  int tp = 1;
  int pp = 1;

  int ranks() const { return tp * pp; }
};

/// What the workers' senders and receivers are set to. See kvferry::Options.
struct Tuning {
  std::string transport = "auto";
  bool tcp_only = false;
  int64_t staging_bytes = 0;
  int max_sms = 0;
  /// The longest that a transfer, or any one step of a worker, may take.
  double timeout_s = 60;
};

/// A prefill and a decode instance, and what lies between them.
struct Scenario {
  Shape shape;
  Device device;
  /// Slots in each rank's pool; a whole number of pages on both sides.
  int64_t pool_slots = 0;
  Side prefill;
  Side decode;
  Tuning tuning;
};

/// Requests that lie in the pools side by side. They are filled before the clock starts, and
/// checked after it has stopped.
struct Batch {
  std::vector<int64_t> tokens;
  int in_flight = 1;
  /// If set, each request is pushed layer by layer, at even steps over this time.
  double prefill_s = 0;
};

}  // namespace kvferry::bench
