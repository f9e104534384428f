#include "kernels/copy/copy.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>
#include <vector>

#include "base/require.h"
#include "kernels/backends.h"
#include "kernels/copy/upload.h"

namespace kvferry::kernels {
namespace {

/// A destination this large will not be in a core's cache by the time it is read.
constexpr int64_t kStreamingBytes = int64_t{4} << 20;

cpu::Stores stores_for(const Copy& copy) {
  int64_t token_bytes = 0;
  for (const PlaneBatch& batch : copy.batches) token_bytes += batch.layers * batch.row_bytes();
  return token_bytes >= kStreamingBytes / copy.tokens ? cpu::Stores::kStreaming
                                                      : cpu::Stores::kCached;
}

void require_at_most(int64_t count, int64_t limit, const char* what) {
  KVFERRY_REQUIRE(count <= limit, "a copy of {} {} is past the limit of {}", count, what, limit);
}

ListedRoutes routes_of(const int32_t* source_slots, const int32_t* destination_slots) {
  return {.source = {{source_slots}}, .destination = {{destination_slots}}};
}

/// Both back ends take a slot for each token. A GPU that expanded blocks itself would have many
/// warps read one line of pinned memory, and they take turns at that.
void expand(const int32_t* starts, SlotBlocks blocks, std::span<int32_t> slots) {
  if (blocks.tokens == 1) return void(std::copy_n(starts, slots.size(), slots.begin()));
  for (int32_t offset = blocks.offset; !slots.empty(); offset = 0) {
    const size_t count = std::min<size_t>(blocks.tokens - offset, slots.size());
    std::iota(slots.begin(), slots.begin() + count, *starts++ + offset);
    slots = slots.subspan(count);
  }
}

const int32_t* by_token(const int32_t* starts, SlotBlocks blocks, int64_t tokens,
                        std::vector<int32_t>& room) {
  if (starts == nullptr || blocks.tokens == 1) return starts;
  room.resize(tokens);
  expand(starts, blocks, room);
  return room.data();
}

}  // namespace

void run(const Copy& copy, const gpu::Executor& executor) {
  if (copy.tokens <= 0) return;
  require_at_most(copy.tokens, kMaxSlots, "tokens");
  if (executor.device.is_cuda()) {
    cuda::run(copy, executor);
  } else {
    cpu::run(copy, stores_for(copy));
  }
}

void copy_on_host(const RowCopy& copy) {
  if (copy.tokens <= 0) return;
  require_at_most(copy.tokens, kMaxSlots, "tokens");
  std::array<std::vector<int32_t>, 2> room;
  const int32_t* const from = by_token(copy.source_slots, copy.source_blocks, copy.tokens, room[0]);
  const int32_t* const to =
      by_token(copy.destination_slots, copy.destination_blocks, copy.tokens, room[1]);
  cpu::run(ConvertedRows{copy.converted, from, to, copy.tokens});
  const std::vector<PlaneBatch> batches = batch_planes(copy.pairs);
  const Copy whole{batches, routes_of(from, to), copy.tokens};
  // However small the chunk, the pages that it is scattered to are cold.
  const bool streaming = copy.bypass_cache || copy.destination_slots != nullptr;
  cpu::run(whole, streaming ? cpu::Stores::kStreaming : stores_for(whole));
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
  size_t staged = 0;
  const auto stage = [&](const int32_t* starts, SlotBlocks blocks) -> const int32_t* {
    if (starts == nullptr) return nullptr;
    expand(starts, blocks, std::span(pinned + staged, copy.tokens));
    return on_device + std::exchange(staged, staged + static_cast<size_t>(copy.tokens));
  };
  const int32_t* const from = stage(copy.source_slots, copy.source_blocks);
  const int32_t* const to = stage(copy.destination_slots, copy.destination_blocks);
  const gpu::Executor executor{tables_->device, stream, max_sms};
  cuda::upload(tables_->pinned_slots.data(), tables_->device_slots.data(), staged * sizeof(int32_t),
               executor);

  const std::vector<PlaneBatch> batches = batch_planes(copy.pairs);
  run({batches, routes_of(from, to), copy.tokens}, executor);
  cuda::run(ConvertedRows{copy.converted, from, to, copy.tokens}, executor);
}

}  // namespace kvferry::kernels
