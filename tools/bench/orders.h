#pragma once

#include <chrono>
#include <cstdint>
#include <ctime>
#include <string>
#include <vector>

#include "bench/scenario.h"

// What a benchmark tells its worker processes, and what they answer: one reply to each order.

namespace kvferry::bench {

/// Seconds on the monotonic clock, which all processes of a machine share.
inline double now_s() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// The processor time that this process, or this thread, has used.
inline double cpu_s(clockid_t clock = CLOCK_PROCESS_CPUTIME_ID) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) / 1e9;
}

/// One rank's place in a scenario.
struct Assignment {
  Scenario scenario;
  std::string coordinator;
  bool sends = false;
  int rank = 0;
  /// Empty for what the environment says.
  std::string token = {};
};

/// What a rank must know of its peer to connect to it.
using Greeting = std::vector<uint8_t>;

struct Order {
  enum class Verb {
    kJoin,    ///< Allocate a pool and start a sender or a receiver, as `assignment` says.
    kMeet,    ///< Connect to the rank whose `greeting` this is. The engine needs none.
    kLoad,    ///< Place `batch` in the pool, and on a sender fill it.
    kRun,     ///< Move the batch. Senders begin at `start_s`, receivers at once.
    kVerify,  ///< On a receiver, check the batch.
    kLeave,   ///< Close, and free the pool.
  };

  Verb verb = Verb::kLeave;
  Assignment assignment = {};
  Greeting greeting = {};
  Batch batch = {};
  /// The number of the batch's first request, which seeds its data. No number is used twice, so
  /// what an earlier request left in memory never passes for a later one.
  uint64_t first_request = 0;
  double start_s = 0;
};

/// One request on one rank, as readings of now_s().
struct Timing {
  double called_s = 0;
  /// When `send`, `receive` or the last `push` returned.
  double returned_s = 0;
  double done_s = 0;
};

struct Reply {
  /// Empty if the order was carried out.
  std::string error;
  /// After kJoin. The time to start leaves out that to allocate the pool.
  Greeting greeting;
  double ready_s = 0;
  /// After kRun.
  std::vector<Timing> timings;
  std::string path;
  int64_t wire_bytes = 0;
  std::vector<double> decode_step_s;
  int64_t peak_host_bytes = 0;
  double cpu_s = 0;
};

}  // namespace kvferry::bench
