#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <span>
#include <vector>

#include "gpu/scratch.h"
#include "kernels/copy/copy.h"
#include "ops/rows.h"
#include "ops/tensor.h"

namespace kvferry::ops {

/// The stream in which the caller's work on a GPU is ordered.
using CurrentStream = std::function<Stream(Device)>;

/// The multiprocessors of a copy to or from pinned memory, where the caller sets no budget. They
/// fill any link to the host; more would only wait.
inline constexpr int kHostLinkSms = 16;

/// Where one call runs: on the GPU that any of its tensors is on, or else on the calling thread.
/// That GPU is current while this lives.
class CallContext {
 public:
  using Tensors = std::initializer_list<std::reference_wrapper<const Tensor>>;

  /// Throws unless the GPU can reach all `buffers`. `indices` and `tables` may be anywhere. If
  /// nothing else names a GPU, the first address in a table does, and then `fallback`.
  CallContext(const CurrentStream& current_stream, Tensors buffers, Tensors indices,
              Tensors tables = {}, Device fallback = Device::host());
  CallContext(const CurrentStream& current_stream, Device device);

  const gpu::Executor& executor() const { return executor_; }
  bool on_gpu() const { return executor_.device.is_cuda(); }
  void limit_sms(int max_sms) { executor_.max_sms = max_sms; }

  /// The tensor, or a copy of it where the GPU cannot reach it. The copy lives as long as this.
  const std::byte* reachable(const Tensor& tensor);
  kernels::Indices indices(const Tensor& tensor);
  /// Slots in pageable memory that have been checked.
  kernels::SlotList slots(std::span<const int32_t> slots, const char* name);
  /// The first `count` entries of a pointer table.
  const uint64_t* addresses(const Tensor& table, int64_t count);
  /// Copies host memory to the GPU, for as long as this lives. Throws during a graph capture.
  const std::byte* upload(const void* data, int64_t bytes, const char* name);
  /// Throws if the stream is being captured: a replay would not read `name` on the host again.
  void refuse_capture(const char* name) const;

  /// On the CPU, throws std::out_of_range for the first token that a kernel would leave out and
  /// flag. The names are those of the arguments that the slots come from.
  void check_routes(const kernels::Routes& routes, int64_t tokens, const char* source_name,
                    const char* destination_name) const;

 private:
  gpu::Executor executor_;
  gpu::DeviceScope scope_;
  std::vector<gpu::Scratch> uploads_;
};

/// Throws unless a tensor is a pointer table of at least `count` entries.
void require_table(const Tensor& table, int64_t count);

/// Throws std::out_of_range for the first token whose route is. The routes' arrays are on the host.
void require_in_bounds(const kernels::Routes& routes, int64_t tokens, const char* source_name,
                       const char* destination_name);

/// Pairs of buffers that go through one launch, with the same slots.
class BufferPairs {
 public:
  void add(const Rows& source, const Rows& destination);

  /// The slots that every source, or every destination, has.
  int32_t source_capacity() const { return source_capacity_; }
  int32_t destination_capacity() const { return destination_capacity_; }

  /// The names are those of CallContext::check_routes.
  void run(const CallContext& call, const kernels::Routes& routes, int64_t tokens,
           const char* source_name, const char* destination_name) const;

 private:
  std::vector<kernels::PlaneBatch> batches_;
  int32_t source_capacity_ = kernels::kMaxSlots;
  int32_t destination_capacity_ = kernels::kMaxSlots;
};

}  // namespace kvferry::ops
