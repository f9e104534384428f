#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "bench/pattern.h"
#include "bench/shapes.h"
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
  /// The pool is many small mappings of CUDA's virtual memory API, as in PyTorch's expandable
  /// segments.
  bool expandable = false;
  /// Context parallelism, interleaved by single tokens.
  int cp = 1;
  /// Pages are shuffled in runs of so many adjacent ones.
  int run_pages = 1;
  Values values = Values::kAnyBits;
  /// Whatever the scenario's device. Like a remote instance, it then takes no turn on the GPU.
  bool on_host = false;

  int ranks() const { return tp * pp * cp; }
};

/// What the workers' senders and receivers are set to. See kvferry::Options.
struct Tuning {
  std::string transport = "auto";
  bool tcp_only = false;
  /// Left off, cache bytes travel in the clear even if the environment has a token.
  bool tls = false;
  int64_t staging_bytes = 0;
  int max_sms = 0;
  bool checksum = false;
  std::string compression = "auto";
  /// The longest that a transfer, or any one step of a worker, may take.
  double timeout_s = 60;
};

/// What moves the bytes. All but the engine are yardsticks, between two ranks with equal pools.
enum class Carrier {
  kEngine,
  kUcxBuffer,   ///< One UCX message that is the whole pool.
  kUcxGets,     ///< One UCX get for each page of each layer and part.
  kNcclBuffer,  ///< One NCCL send and receive of the whole pool.
  kSockets,     ///< The whole pool, in equal parts over as many TCP sockets as are `in_flight`.
};

/// The numbers of sockets among which their ceiling is sought.
inline constexpr std::array kSocketCounts{1, 2, 4, 8, 16, 32};

/// A prefill and a decode instance, and what lies between them.
struct Scenario {
  Shape shape;
  Device device;
  /// The tokens that an instance has room for; a whole number of pages on both sides.
  int64_t pool_slots = 0;
  Side prefill;
  Side decode;
  Tuning tuning;
  Carrier carrier = Carrier::kEngine;
  /// A file of real KV to fill the pools from. Empty for random data.
  std::string data = {};
};

/// What stands in for a decode step.
enum class Step {
  kReads,     ///< Bound by memory, as with a small batch.
  kProducts,  ///< Bound by arithmetic, as with a large one. Only on a GPU.
};

/// Requests that lie in the pools side by side. They are filled before the clock starts, and
/// checked after it has stopped.
struct Batch {
  std::vector<int64_t> tokens;
  int in_flight = 1;
  /// If set, each request is pushed layer by layer, at even steps over this time.
  double prefill_s = 0;
  /// Request `i` is not sent before `late_s + i * interval_s`. Receivers do not wait for that.
  double late_s = 0;
  double interval_s = 0;
  /// For so long, the receivers run stand-in decode steps meanwhile.
  double decode_s = 0;
  Step step = Step::kReads;
  /// The last request is sent later still, by so much.
  double last_late_s = 0;
  /// Receivers say which instance will send.
  bool names_sender = false;
};

}  // namespace kvferry::bench
