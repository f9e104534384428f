#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "gpu/device.h"

// GPU memory as seen from another process. All of it needs a current GPU, and throws CudaError.

namespace kvferry::gpu {

struct Allocation {
  std::byte* base = nullptr;
  size_t bytes = 0;
};

using IpcHandle = std::array<uint8_t, 64>;

Allocation allocation_of(const void* address);

/// Only memory from cudaMalloc has a handle; that of the virtual memory API and of pools has none.
IpcHandle export_allocation(const Allocation& allocation);

/// Maps another process's allocation. Its size is the driver's word, not the other process's.
Buffer import_allocation(const IpcHandle& handle);

/// What the current GPU reads a GPU's memory through.
struct Link {
  enum class Kind { kSameGpu, kNvLink, kPcie };

  Kind kind = Kind::kSameGpu;
  /// The current GPU's major compute capability.
  int generation = 0;
};

/// `address` is from pci_address. A GPU that is hidden from this process counts as behind PCIe.
Link link_to(const std::string& address);

}  // namespace kvferry::gpu
