#include <nvtx3/nvToolsExt.h>

#include "kernels/trace.h"

namespace kvferry::kernels {

uint64_t begin_range(const char* name) { return nvtxRangeStartA(name); }

void end_range(uint64_t range) { nvtxRangeEnd(range); }

}  // namespace kvferry::kernels
