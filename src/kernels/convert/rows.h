#pragma once

#include <cstdint>
#include <span>

#include "core/cache/conversion.h"
#include "gpu/device.h"
#include "kernels/copy/planes.h"
#include "kernels/index/slot_blocks.h"

// The part of a RowCopy that changes its numbers on the way. Both back ends compute in float32 and
// round to nearest even, so they give torch's bits. A NaN stays one.

namespace kvferry::kernels {

struct ConvertedPair {
  /// Its `head_bytes` are the source's.
  PlanePair planes;
  core::Conversion conversion;

  int64_t head_elements() const { return planes.head_bytes / core::bytes_of(conversion.from); }
};

/// The slots are in memory that the back end can read.
struct ConvertedRows {
  std::span<const ConvertedPair> pairs;
  SlotBlocks source_slots;
  SlotBlocks destination_slots;
  int64_t tokens = 0;
};

namespace cpu {
void run(const ConvertedRows& rows);
}

namespace cuda {
/// Loads the kernels onto the current GPU.
void load_conversions();
/// Throws std::invalid_argument if an element is not aligned to its size.
void run(const ConvertedRows& rows, const gpu::Executor& executor);
}  // namespace cuda

}  // namespace kvferry::kernels
