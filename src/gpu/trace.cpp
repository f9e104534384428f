#include "gpu/trace.h"

// Serving images often have nvcc without NVTX's header.
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

uint64_t kvferry::gpu::begin_range(const char* name) {
  // Left to itself, NVTX fills its table of functions while other threads read it.
  [[maybe_unused]] static const bool kStarted = (nvtxInitialize(nullptr), true);
  return nvtxRangeStartA(name);
}

void kvferry::gpu::end_range(uint64_t range) { nvtxRangeEnd(range); }
#else
uint64_t kvferry::gpu::begin_range(const char* /*name*/) { return 0; }
void kvferry::gpu::end_range(uint64_t /*range*/) {}
#endif
