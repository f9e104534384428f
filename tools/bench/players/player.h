#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bench/orders.h"
#include "bench/pool.h"

namespace kvferry::bench {

/// One rank of a scenario: its pool, and in a subclass the carrier that moves requests to or from
/// it. The methods are the verbs of an Order. Owned by the worker's main thread.
class Player {
 public:
  explicit Player(const Assignment& assignment);
  virtual ~Player() = default;
  Player(const Player&) = delete;
  Player& operator=(const Player&) = delete;

  /// When the pool was there, and the carrier began to start.
  double allocated_s() const { return allocated_s_; }

  virtual Greeting greeting() const { return {}; }
  virtual void meet(const Greeting& /*peer*/) {}
  virtual void load(const Batch& batch, uint64_t first_request);
  virtual Reply run(double start_s) = 0;
  void verify();

 protected:
  const Scenario& scenario() const { return scenario_; }
  bool sends() const { return sends_; }
  const Side& side() const { return sends_ ? scenario_.prefill : scenario_.decode; }
  Device device() const { return side().on_host ? Device::host() : scenario_.device; }
  const Pool& pool() const { return pool_; }
  const Batch& batch() const { return batch_; }
  uint64_t first_request() const { return first_request_; }
  /// One list for each request of the batch.
  const std::vector<SlotList>& slots() const { return slots_; }
  /// Where a sender or a receiver with a pool like this one has the batch.
  std::vector<SlotList> slots_of(bool sender) const;

  static void sleep_until_s(double time_s);

 private:
  Scenario scenario_;
  bool sends_;
  gpu::DeviceScope device_scope_;
  Pool pool_;
  double allocated_s_ = 0;
  Batch batch_;
  uint64_t first_request_ = 0;
  std::vector<SlotList> slots_;
};

std::unique_ptr<Player> make_engine_player(const Assignment& assignment);
// These move the first request of a batch.
std::unique_ptr<Player> make_ucx_player(const Assignment& assignment);
std::unique_ptr<Player> make_sockets_player(const Assignment& assignment);
std::unique_ptr<Player> make_nccl_player(const Assignment& assignment);

/// Why NCCL cannot be loaded, if it cannot.
std::optional<std::string> nccl_obstacle();

}  // namespace kvferry::bench
