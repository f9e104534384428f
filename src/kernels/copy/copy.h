#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "gpu/device.h"
#include "kernels/convert/rows.h"
#include "kernels/copy/planes.h"
#include "kernels/index/routes.h"
#include "kernels/index/slot_blocks.h"
#include "kvferry/device.h"

namespace kvferry::kernels {

/// The one copy: for each batch, each of its layers and each `i < tokens`, the row at
/// `routes(i).source` goes to `routes(i).destination`. No row is both read and written.
struct Copy {
  std::span<const PlaneBatch> batches;
  Routes routes = {};
  int64_t tokens = 0;
};

/// Runs the copy on the calling thread, or queues it on the executor's GPU, which must be current.
/// There it neither allocates nor synchronises, and is one launch for up to 6 batches with 336
/// listed addresses. Tokens that are out of range are left out, and a GPU notes them (see
/// flag.h).
void run(const Copy& copy, const gpu::Executor& executor);

/// For each pair and each `i < tokens`, the row at `source_slots[i]` goes to
/// `destination_slots[i]`. Everything here is host memory, and the two sides do not overlap.
struct RowCopy {
  std::span<const PlanePair> pairs;
  SlotBlocks source_slots = {};
  SlotBlocks destination_slots = {};
  int64_t tokens = 0;
  /// On the host: this core will not read the destination, however small it is.
  bool bypass_cache = false;
  /// Further pairs, whose numbers change on the way.
  std::span<const ConvertedPair> converted = {};
};

/// Runs the copy between host planes, on the calling thread. When it returns, the bytes are visible
/// to whichever thread synchronises with this one.
void copy_on_host(const RowCopy& copy);

/// Launches copies whose planes are on the current GPU or in pinned memory, all pairs in one
/// kernel. It owns the memory through which the slots reach the GPU, so a launch neither allocates
/// nor synchronises, and the next launch must wait until the last one has finished.
class CopyLauncher {
 public:
  CopyLauncher(int max_pairs, int64_t max_tokens);
  ~CopyLauncher();
  CopyLauncher(const CopyLauncher&) = delete;
  CopyLauncher& operator=(const CopyLauncher&) = delete;

  /// `copy` need not outlive the call. A `max_sms` of 0 is the whole GPU.
  void launch(const RowCopy& copy, int max_sms, Stream stream);

 private:
  struct Tables;
  std::unique_ptr<Tables> tables_;
};

}  // namespace kvferry::kernels
