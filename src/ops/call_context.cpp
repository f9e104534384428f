#include "ops/call_context.h"

#include <algorithm>

#include "base/require.h"
#include "kernels/index/indices.h"

namespace kvferry::ops {
namespace {

Device choose_device(CallContext::Tensors buffers, CallContext::Tensors indices,
                     CallContext::Tensors tables, Device fallback) {
  const Tensor* first = nullptr;
  for (const CallContext::Tensors tensors : {buffers, indices, tables}) {
    for (const Tensor& tensor : tensors) {
      if (!tensor.device.is_cuda()) continue;
      if (first == nullptr) first = &tensor;
      KVFERRY_REQUIRE(tensor.device == first->device, "{} is on {}, but {} is on {}", tensor.name,
                      to_string(tensor.device), first->name, to_string(first->device));
    }
  }
  if (first != nullptr) return first->device;

  for (const Tensor& table : tables) {
    if (table.empty()) continue;
    require_table(table, 1);
    const Device device = gpu::device_holding(*reinterpret_cast<void* const*>(table.data));
    if (device.is_cuda()) return device;
  }
  return fallback;
}

}  // namespace

CallContext::CallContext(const CurrentStream& current_stream, Device device)
    : executor_{device, device.is_cuda() ? current_stream(device) : nullptr}, scope_(device) {}

CallContext::CallContext(const CurrentStream& current_stream, Tensors buffers, Tensors indices,
                         Tensors tables, Device fallback)
    : CallContext(current_stream, choose_device(buffers, indices, tables, fallback)) {
  if (!on_gpu()) return;
  for (const Tensor& buffer : buffers) {
    if (buffer.device.is_cuda() || buffer.empty()) continue;
    KVFERRY_REQUIRE(gpu::is_gpu_addressable(buffer.data),
                    "{} is in pageable host memory, which a kernel on {} cannot reach; pin it",
                    buffer.name, to_string(executor_.device));
    executor_.max_sms = kHostLinkSms;
  }
}

const std::byte* CallContext::reachable(const Tensor& tensor) {
  if (tensor.device == executor_.device || tensor.empty() || gpu::is_gpu_addressable(tensor.data)) {
    return tensor.data;
  }
  return upload(tensor.data, tensor.span_bytes(), tensor.name);
}

kernels::Indices CallContext::indices(const Tensor& tensor) {
  kernels::Indices indices = tensor.as_indices();
  indices.data = reachable(tensor);
  return indices;
}

kernels::SlotList CallContext::slots(std::span<const int32_t> slots, const char* name) {
  if (!on_gpu()) return {{slots.data()}};
  return {{upload(slots.data(), static_cast<int64_t>(slots.size_bytes()), name)}};
}

const uint64_t* CallContext::addresses(const Tensor& table, int64_t count) {
  require_table(table, count);
  // A kernel that met pageable memory would lose the whole context.
  for (int64_t entry = 0; on_gpu() && !table.device.is_cuda() && entry < count; ++entry) {
    KVFERRY_REQUIRE(gpu::is_gpu_addressable(reinterpret_cast<void* const*>(table.data)[entry]),
                    "{}[{}] points to memory that is neither on a GPU nor pinned", table.name,
                    entry);
  }
  return reinterpret_cast<const uint64_t*>(reachable(table));
}

const std::byte* CallContext::upload(const void* data, int64_t bytes, const char* name) {
  refuse_capture(name);
  std::byte* const copy = uploads_.emplace_back(bytes, executor_).data();
  gpu::memcpy_async(copy, data, static_cast<size_t>(bytes), executor_.stream);
  return copy;
}

void CallContext::refuse_capture(const char* name) const {
  KVFERRY_REQUIRE(!gpu::is_capturing(executor_.stream),
                  "{} is read on the host during the call, so no CUDA graph can capture it", name);
}

void CallContext::check_routes(const kernels::Routes& routes, int64_t tokens,
                               const char* source_name, const char* destination_name) const {
  if (!on_gpu()) require_in_bounds(routes, tokens, source_name, destination_name);
}

void require_table(const Tensor& table, int64_t count) {
  KVFERRY_REQUIRE(table.dtype == kUint64 || table.dtype == kInt64,
                  "{} holds addresses, so it must be uint64 or int64, not {}", table.name,
                  table.dtype.name());
  KVFERRY_REQUIRE(table.numel() >= count, "{} has {} addresses, but {} are needed", table.name,
                  table.numel(), count);
  Tensor entries = table;
  entries.dtype = kInt64;
  KVFERRY_REQUIRE(entries.as_indices().stride == 1, "{} must be contiguous", table.name);
}

void require_in_bounds(const kernels::Routes& routes, int64_t tokens, const char* source_name,
                       const char* destination_name) {
  const std::optional<int32_t> token = kernels::first_out_of_range(routes, tokens);
  if (!token) return;
  const auto* listed = std::get_if<kernels::ListedRoutes>(&routes);
  if (listed == nullptr) {
    throw std::out_of_range(
        fmt::format("{}: token {} lies outside the buffer", destination_name, *token));
  }
  const bool in_source = (*listed)(*token).source == kernels::kOutOfRange;
  const kernels::SlotList& list = in_source ? listed->source : listed->destination;
  const std::string limit = list.capacity == kernels::kMaxSlots
                                ? ""
                                : fmt::format(": the buffer has room for {}", list.capacity);
  throw std::out_of_range(fmt::format("{} has {}, which is out of range{}",
                                      in_source ? source_name : destination_name,
                                      list.indices[*token], limit));
}

void BufferPairs::add(const Rows& source, const Rows& destination) {
  batches_.reserve(2);
  pair_rows(source, destination, batches_);
  source_capacity_ = static_cast<int32_t>(std::min<int64_t>(source_capacity_, source.capacity));
  destination_capacity_ =
      static_cast<int32_t>(std::min<int64_t>(destination_capacity_, destination.capacity));
}

void BufferPairs::run(const CallContext& call, const kernels::Routes& routes, int64_t tokens,
                      const char* source_name, const char* destination_name) const {
  call.check_routes(routes, tokens, source_name, destination_name);
  kernels::run(kernels::Copy{batches_, routes, tokens}, call.executor());
}

}  // namespace kvferry::ops
