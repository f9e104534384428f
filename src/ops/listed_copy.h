#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/convert/numbers.h"
#include "ops/call_context.h"
#include "ops/rows.h"

// Copies whose slots the host knows. It can check and order them, and the two sides may then be in
// any memories at all.

namespace kvferry::ops {

struct Memory {
  Device device = Device::host();
  /// Only ever true of host memory that is copied to or from a GPU.
  bool pinned = false;

  friend bool operator==(Memory, Memory) = default;
};

/// Batches that lead from one memory to one other.
struct ListedCopy {
  Memory source;
  Memory destination;
  kernels::Conversion conversion = {};
  std::vector<kernels::PlaneBatch> batches = {};

  /// The GPU on either side, or else the host.
  Device device() const { return source.device.is_cuda() ? source.device : destination.device; }
  /// Whether that device reaches both sides.
  bool is_direct() const;

  /// Runs a direct copy in its context, with routes that can be read there.
  void run(const CallContext& call, const kernels::ListedRoutes& routes, int64_t tokens) const;
  /// Runs any copy. The lists are pageable, checked and of one length. Rows that no one device
  /// reaches go through dense buffers, and then the call waits for the source's GPU.
  void run(const CurrentStream& current_stream, std::span<const int32_t> source_slots,
           std::span<const int32_t> destination_slots, int max_sms, const char* slots_name) const;
};

/// Brings a tensor of indices to the host, which waits for its GPU, as int64 in row-major order.
std::vector<int64_t> read_indices(const CurrentStream& current_stream, const Tensor& tensor);

/// Pairs of slots, and the arguments that they came from.
struct SlotPairs {
  std::vector<int64_t> sources;
  std::vector<int64_t> destinations;
  const char* source_name;
  const char* destination_name;
  kernels::Negative negative = kernels::Negative::kIsOutOfRange;
};

/// Reads a tensor of [pairs, 2].
SlotPairs read_mapping(const CurrentStream& current_stream, const Tensor& block_mapping,
                       kernels::Negative negative);

/// Copies rows as a loop over the pairs would: a later pair sees what an earlier one wrote.
/// Differing dtypes are converted.
class OrderedCopy {
 public:
  void add(const Rows& source, const Rows& destination);
  void run(const CurrentStream& current_stream, const SlotPairs& pairs) const;

 private:
  /// How a destination shares memory with its source.
  enum class Overlap : uint8_t { kNone, kSlotForSlot, kUnknown };

  /// Buffers for which the pairs mean the same.
  struct Group {
    ListedCopy listed;
    int32_t source_capacity;
    int32_t destination_capacity;
    Overlap overlap;
  };

  static Overlap overlap_of(const Rows& source, const Rows& destination);
  static void run_in_rounds(const CurrentStream& current_stream, const Group& group,
                            const SlotPairs& pairs);

  std::vector<Group> groups_;
};

}  // namespace kvferry::ops
