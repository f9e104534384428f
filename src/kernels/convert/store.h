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

/// The scaled store: a copy that converts each element, and in which the later of two tokens with
/// one destination wins. A token whose source is left out must have its destination left out too.
struct Store {
  std::span<const ConvertedBatch> batches;
  ListedRoutes routes = {};
  int64_t tokens = 0;
  /// Where no destination repeats, or any winner will do, a GPU need not look for the last.
  bool last_wins = true;
};

/// On a GPU it neither allocates nor synchronises, and takes all multiprocessors.
void run(const Store& store, const gpu::Executor& executor);

}  // namespace kvferry::kernels
