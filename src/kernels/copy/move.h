#pragma once

#include <cstdint>

#include "gpu/device.h"
#include "kernels/index/routes.h"

namespace kvferry::kernels {

/// The in-place move: within each buffer, the row at `routes(i).source` goes to
/// `routes(i).destination`, and all reads precede all writes. The arrays are in memory that whoever
/// runs it can read.
struct Move {
  const uint64_t* buffers = nullptr;
  /// For each buffer, the width of a row, which is also the distance between two.
  Indices row_bytes = {};
  int64_t num_buffers = 0;
  ListedRoutes routes = {};
  int64_t tokens = 0;
  /// A guess at `row_bytes` that shapes the launch, or 0. It never changes the result.
  int64_t expected_row_bytes = 0;
};

/// On a GPU this is one launch up to 1,024 tokens, and above that three and a Scratch. Of two
/// tokens with one destination, the CPU keeps the later.
void run(const Move& move, const gpu::Executor& executor);

}  // namespace kvferry::kernels
