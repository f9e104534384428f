#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "gpu/device.h"

namespace kvferry::gpu {

/// Uninitialised memory on the executor's GPU, which must be current, for the work that is queued
/// on its stream while this object lives. It is taken and given back in stream order, so nothing
/// waits and a graph can capture it. Up to 64 MiB stay reserved between uses.
class Scratch {
 public:
  Scratch(int64_t bytes, const Executor& executor);

  std::byte* data() const { return memory_.get(); }

 private:
  std::unique_ptr<std::byte, std::function<void(std::byte*)>> memory_;
};

/// The GPU whose memory holds `address`, or else the host. It never starts CUDA, which a process
/// that is yet to fork could not afford.
Device device_holding(const void* address);

}  // namespace kvferry::gpu
