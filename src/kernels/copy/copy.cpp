#include "kernels/copy/copy.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/require.h"
#include "kernels/backends.h"
#include "kernels/copy/upload.h"

namespace kvferry::kernels {
namespace {

/// A destination this large will not be in a core's cache by the time it is read.
constexpr int64_t kStreamingBytes = int64_t{4} << 20;

cpu::Stores stores_for(std::span<const PlaneBatch> batches, int64_t tokens) {
  int64_t token_bytes = 0;
  for (const PlaneBatch& batch : batches) token_bytes += batch.layers * batch.row_bytes();
  return token_bytes >= kStreamingBytes / tokens ? cpu::Stores::kStreaming : cpu::Stores::kCached;
}

void require_at_most(int64_t count, int64_t limit, const char* what) {
  KVFERRY_REQUIRE(count <= limit, "a copy of {} {} is past the limit of {}", count, what, limit);
}

}  // namespace

void run(const Copy& copy, const gpu::Executor& executor) {
  if (copy.tokens <= 0) return;
  require_at_most(copy.tokens, kMaxSlots, "tokens");
  if (executor.device.is_cuda()) {
    cuda::run(copy, executor);
  } else {
    cpu::run(copy, stores_for(copy.batches, copy.tokens));
  }
}

void copy_on_host(const RowCopy& copy) {
  if (copy.tokens <= 0) return;
  require_at_most(copy.tokens, kMaxSlots, "tokens");
  const BlockRoutes routes{copy.source_slots, copy.destination_slots};
  cpu::run(ConvertedRows{copy.converted, routes.source, routes.destination, copy.tokens});
  const std::vector<PlaneBatch> batches = batch_planes(copy.pairs);
  // However small the chunk, the pages that it is scattered to are cold.
  const bool streaming = copy.bypass_cache || routes.destination.starts != nullptr;
  cpu::run(BlockCopy{batches, routes, copy.tokens},
           streaming ? cpu::Stores::kStreaming : stores_for(batches, copy.tokens));
}

struct CopyLauncher::Tables {
  Device device;
  int max_pairs;
  int64_t max_tokens;
  gpu::Buffer pinned_slots;
  gpu::Buffer device_slots;
};

CopyLauncher::CopyLauncher(int max_pairs, int64_t max_tokens) {
  const Device device = gpu::current();
  const gpu::DeviceScope scope(device);
  const size_t bytes =
      2 * static_cast<size_t>(max_tokens) * sizeof(int32_t) + cuda::kUploadUnitBytes;
  tables_ = std::make_unique<Tables>(Tables{
      device, max_pairs, max_tokens, gpu::Buffer::pinned(bytes), gpu::Buffer::on(device, bytes)});
  cuda::load_upload();
  cuda::load_copy();
  cuda::load_conversions();
}

CopyLauncher::~CopyLauncher() = default;

void CopyLauncher::launch(const RowCopy& copy, int max_sms, Stream stream) {
  require_at_most(std::ssize(copy.pairs), tables_->max_pairs, "pairs");
  require_at_most(copy.tokens, tables_->max_tokens, "tokens");
  if (copy.tokens <= 0) return;

  auto* const pinned = reinterpret_cast<int32_t*>(tables_->pinned_slots.data());
  auto* const on_device = reinterpret_cast<int32_t*>(tables_->device_slots.data());
  int64_t staged = 0;
  const auto stage = [&](const SlotBlocks& slots) {
    const int64_t count = slots.count(copy.tokens);
    std::copy_n(slots.starts, count, pinned + staged);
    return slots.at(on_device + std::exchange(staged, staged + count));
  };
  const BlockRoutes routes{stage(copy.source_slots), stage(copy.destination_slots)};
  const std::vector<PlaneBatch> batches = batch_planes(copy.pairs);
  const gpu::Executor executor{tables_->device, stream, max_sms};
  cuda::upload(tables_->pinned_slots.data(), tables_->device_slots.data(), staged * sizeof(int32_t),
               executor);
  cuda::run(BlockCopy{batches, routes, copy.tokens}, executor);
  cuda::run(ConvertedRows{copy.converted, routes.source, routes.destination, copy.tokens},
            executor);
}

}  // namespace kvferry::kernels
