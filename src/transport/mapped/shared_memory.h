#pragma once

#include <cstddef>

#include "core/types.h"
#include "gpu/device.h"

namespace kvferry::transport {

/// Host memory that other processes of this machine and user can map. It has no name in any file
/// system, so a crash leaves nothing behind.
struct SharedMemory {
  gpu::Buffer buffer;
  /// Open for as long as `buffer` lasts.
  int descriptor = -1;
};

// Both throw std::runtime_error.
SharedMemory create_shared_memory(core::NodeId owner, size_t bytes);

/// Opens nothing but memory that was made for `owner` and that cannot shrink.
gpu::Buffer map_shared_memory(core::NodeId owner, int process, int descriptor);

}  // namespace kvferry::transport
