#pragma once

#include <memory>
#include <span>

#include "gpu/device.h"

namespace kvferry::gpu {

/// Host memory, and what keeps it from being freed.
struct OwnedMemory {
  const void* address;
  std::shared_ptr<void> owner;
};

/// Holds the owners of those memories that are pinned until the stream has passed the work now in
/// it. A framework knows nothing of that work, and would hand a dropped tensor's memory out again.
/// Later calls release them, on their own thread. A graph's memory is left to whoever captures it.
void keep_until_passed(const Executor& executor, std::span<const OwnedMemory> memories);

}  // namespace kvferry::gpu
