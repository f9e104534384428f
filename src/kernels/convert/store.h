#pragma once

#include <cstdint>
#include <span>

#include "gpu/device.h"
#include "kernels/convert/numbers.h"
#include "kernels/copy/planes.h"
#include "kernels/index/routes.h"

namespace kvferry::kernels {

/// `batch.head_bytes` counts the source's bytes. The planes have neither a table nor a list.
struct ConvertedBatch {
  PlaneBatch batch;
  Conversion conversion = {};
};

/// The one store: a copy of a layer's new tokens, which are often few, that may convert each
/// element. Without a list of sources it may read the rows of tokens that are left out.
struct Store {
  std::span<const ConvertedBatch> batches;
  /// Only ListedRoutes go with a conversion or with `last_wins`.
  Routes routes = {};
  int64_t tokens = 0;
  /// Whether the later of two tokens with one destination wins on a GPU, as it does on the CPU.
  /// There must then be no list of sources, and no slot that counts from the end.
  bool last_wins = false;
};

/// On a GPU it neither allocates nor synchronises. With a conversion or `last_wins` it takes all
/// multiprocessors, whatever the budget.
void run(const Store& store, const gpu::Executor& executor);

}  // namespace kvferry::kernels
