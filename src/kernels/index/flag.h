#pragma once

#include <atomic>
#include <cstdint>

#include "kvferry/device.h"
#include "kvferry/export.h"

// A kernel cannot throw, so it leaves out whatever an index would put outside a buffer, and sets
// its GPU's flag. The flags are in pinned host memory, where the host sees them without waiting.

namespace kvferry::kernels {

/// CUDA gives a process far fewer.
inline constexpr int kMaxGpus = 1024;

/// One for each GPU, or null before the first launch. They are never freed, because graphs keep
/// their addresses. A library whose own sources include this header exports the pointer, so that
/// kvferry and kvferry::torch share it in a program that links both.
KVFERRY_API inline std::atomic<uint32_t*> out_of_range_flags __attribute__((used)) = nullptr;

/// For a kernel on that GPU, which must be current, to set.
uint32_t* out_of_range_flag(Device device);

/// If the device's flag is set, clears it and throws std::out_of_range. It makes no CUDA call.
void throw_if_flagged(Device device);

}  // namespace kvferry::kernels
