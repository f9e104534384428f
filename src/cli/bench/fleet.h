#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cli/bench/orders.h"
#include "cli/bench/process.h"
#include "kvferry/coordinator.h"

namespace kvferry::bench {

/// What a batch took, over all ranks. The lists have one entry per request.
struct Outcome {
  std::string path;
  int64_t payload_bytes = 0;
  /// From the first `send` to the last receiver's last DONE.
  double seconds = 0;
  /// From `send` or `open` to the last receiver's DONE.
  std::vector<double> latency_s;
  /// From the return of `send`, or of the last `push`, to the last receiver's DONE.
  std::vector<double> tail_s;
  /// How long the slowest rank's call took to return.
  std::vector<double> send_call_s;
  std::vector<double> receive_call_s;

  double bytes_per_s() const { return static_cast<double>(payload_bytes) / seconds; }
};

/// A coordinator in this process, and worker processes that play one scenario after another. A
/// worker that fails, dies or falls silent makes the call throw and ends all workers; the next
/// scenario gets new ones. Owned by the main thread.
class Fleet {
 public:
  /// Ends the last scenario and starts this one.
  void deploy(const Scenario& scenario);
  /// Fills the batch on the prefill side, moves it, and verifies every byte on the decode side.
  Outcome run(const Batch& batch);
  /// Ends the scenario and frees its pools. The workers stay for the next.
  void withdraw();

  /// The coordinator's address and the workers' process ids, one line each.
  std::string describe() const;

 private:
  struct Member {
    WorkerProcess* process = nullptr;
    bool sends = false;
    int rank = 0;

    std::string name() const;
  };

  std::vector<Reply> command(Order order);
  std::vector<Reply> collect_replies();

  Scenario scenario_;
  std::optional<Coordinator> coordinator_;
  /// By whether they are confined to TCP.
  std::map<bool, std::deque<WorkerProcess>> processes_;
  std::vector<Member> members_;
};

}  // namespace kvferry::bench
