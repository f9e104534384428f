#pragma once

#include <cstdint>

// NVTX ranges, which may overlap. They cost nothing without a profiler, or in a build without NVTX.

namespace kvferry::gpu {

uint64_t begin_range(const char* name);
void end_range(uint64_t range);

}  // namespace kvferry::gpu
