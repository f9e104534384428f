#pragma once

#include <cstdint>

// NVTX ranges, which may overlap. They cost nothing without a profiler, or in a build without CUDA.

namespace kvferry::kernels {

uint64_t begin_range(const char* name);
void end_range(uint64_t range);

}  // namespace kvferry::kernels
