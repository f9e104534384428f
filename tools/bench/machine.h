#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "kvferry/device.h"

namespace kvferry::bench {

/// The hardware under a run, and the memory in which its pools lie.
struct Machine {
  Device device;
  /// Empty when the pools are on the host.
  std::string gpu;
  std::string cpu;
  int cores = 0;
  /// On `device`, when the run began.
  int64_t free_bytes = 0;

  /// Left out, `device` is the first GPU if there is one. Throws for a GPU that is not there.
  static Machine probe(std::optional<Device> device);

  std::string describe() const;

  /// How large one side's pool may be where the user has not set its size. On the host it is small,
  /// because filling and checking a pool takes seconds there.
  int64_t pool_budget_bytes() const;

  /// Throws, ending with `advice`, unless two pools of this size fit beside their staging.
  void require_room_for_pools(int64_t pool_bytes, const std::string& advice) const;
};

int64_t free_gpu_bytes(Device device);
/// The most that this process has had resident or, where the system does not say, what it has now.
int64_t peak_resident_bytes();

}  // namespace kvferry::bench
