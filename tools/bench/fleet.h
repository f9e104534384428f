#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "bench/orders.h"
#include "bench/process.h"
#include "kvferry/coordinator.h"

namespace kvferry::bench {

/// What a batch took, over all ranks.
struct Outcome {
  std::string path;
  int64_t payload_bytes = 0;
  int64_t wire_bytes = 0;
  /// The most that each worker has had resident since it started, summed.
  int64_t peak_host_bytes = 0;
  /// One entry per stand-in decode step.
  std::vector<double> decode_step_s;
  /// From the first `send` to the last receiver's last DONE.
  double seconds = 0;
  /// Processor time of all workers' threads, and of the coordinator's.
  double cpu_s = 0;

  // One entry per request.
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
  /// Ends the last scenario and starts this one. Returns the seconds that the slowest rank took to
  /// start, once it had its pool.
  double deploy(const Scenario& scenario);
  /// Fills the batch on the prefill side, moves it, and verifies every byte on the decode side.
  Outcome run(const Batch& batch);
  /// Ends the scenario and frees its pools. The workers stay for the next.
  void withdraw();
  /// Ends the workers too, so that the next scenario has new ones.
  void dismiss();

  /// The coordinator's address and the workers' process ids, one line each.
  std::string describe() const;

 private:
  struct Member {
    WorkerProcess* process = nullptr;
    bool sends = false;
    int rank = 0;

    std::string name() const;
  };

  /// Each member gets the order with its own assignment, and its entry of `greetings` if any.
  std::vector<Reply> command(Order order, const std::vector<Greeting>& greetings = {});
  std::vector<Reply> collect_replies();

  Scenario scenario_;
  std::string token_;
  std::optional<Coordinator> coordinator_;
  /// By whether they are confined to TCP.
  std::map<bool, std::deque<WorkerProcess>> processes_;
  std::vector<Member> members_;
  uint64_t next_request_ = 0;
};

}  // namespace kvferry::bench
