#include "ops/listed_copy.h"

#include <algorithm>
#include <memory>
#include <numeric>

#include "base/require.h"
#include "kernels/convert/store.h"

namespace kvferry::ops {
namespace {

/// The most that waits in a dense buffer between two memories, unless one token is more.
constexpr int64_t kBounceBytes = int64_t{16} << 20;

void run_batches(std::span<const kernels::PlaneBatch> batches,
                 const kernels::Conversion& conversion, const kernels::ListedRoutes& routes,
                 int64_t tokens, const gpu::Executor& executor) {
  if (conversion.keeps_bits()) {
    kernels::run(kernels::Copy{batches, routes, tokens}, executor);
    return;
  }
  std::vector<kernels::ConvertedBatch> converted;
  for (const kernels::PlaneBatch& batch : batches) converted.push_back({batch, conversion});
  kernels::run(kernels::Store{converted, routes, tokens}, executor);
}

/// The two halves of a copy, which meet in a dense buffer of the destination's dtype.
class BounceBuffer {
 public:
  BounceBuffer(const ListedCopy& listed, const char* slots_name)
      : listed_(listed), slots_name_(slots_name) {
    for (const kernels::PlaneBatch& batch : listed.batches) {
      token_bytes_ += batch.layers * batch.heads * converted(batch.head_bytes);
    }
  }

  int64_t token_bytes() const { return token_bytes_; }

  void gather(CallContext call, std::span<const int32_t> slots, std::byte* on_host) const {
    const int64_t bytes = token_bytes_ * std::ssize(slots);
    const kernels::ListedRoutes routes{.source = call.slots(slots, slots_name_)};
    std::optional<gpu::Scratch> on_gpu;
    if (call.on_gpu()) on_gpu.emplace(bytes, call.executor());

    std::vector<kernels::PlaneBatch> batches = listed_.batches;
    std::byte* next = on_gpu ? on_gpu->data() : on_host;
    for (kernels::PlaneBatch& batch : batches)
      batch.destination = dense(batch, std::ssize(slots), next);
    run_batches(batches, listed_.conversion, routes, std::ssize(slots), call.executor());
    if (!on_gpu) return;
    gpu::memcpy_async(on_host, on_gpu->data(), bytes, call.executor().stream);
    gpu::synchronize(call.executor().stream);
  }

  void scatter(CallContext call, std::span<const int32_t> slots, const std::byte* on_host) const {
    const kernels::ListedRoutes routes{.destination = call.slots(slots, slots_name_)};
    const std::byte* next =
        call.on_gpu() ? call.upload(on_host, token_bytes_ * std::ssize(slots), slots_name_)
                      : on_host;
    std::vector<kernels::PlaneBatch> batches = listed_.batches;
    for (kernels::PlaneBatch& batch : batches) {
      batch.source = dense(batch, std::ssize(slots), next);
      batch.head_bytes = converted(batch.head_bytes);
    }
    run_batches(batches, {}, routes, std::ssize(slots), call.executor());
  }

 private:
  int64_t converted(int64_t bytes) const {
    return bytes / kernels::bytes_of(listed_.conversion.from) *
           kernels::bytes_of(listed_.conversion.to);
  }

  /// Gives a batch its share of the buffer, from `next` on.
  template <class Byte>
  kernels::Planes dense(const kernels::PlaneBatch& batch, int64_t tokens, Byte*& next) const {
    const int64_t head_bytes = converted(batch.head_bytes);
    const int64_t layer_bytes = tokens * batch.heads * head_bytes;
    const Byte* start = std::exchange(next, next + batch.layers * layer_bytes);
    return {.origin = reinterpret_cast<uint64_t>(start),
            .layer_stride = layer_bytes,
            .page_stride = batch.heads * head_bytes,
            .head_stride = head_bytes};
  }

  const ListedCopy& listed_;
  const char* slots_name_;
  int64_t token_bytes_ = 0;
};

/// Joins batches that differ only in where they start, as those of a list of layers do.
std::vector<kernels::PlaneBatch> rebatched(std::span<const kernels::PlaneBatch> batches) {
  const auto plane = [](const kernels::Planes& planes, int64_t layer) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return Plane{reinterpret_cast<void*>(planes.origin + layer * planes.layer_stride),
                 planes.page_stride, planes.token_stride, planes.head_stride};
  };
  std::vector<kernels::PlanePair> pairs;
  for (const kernels::PlaneBatch& batch : batches) {
    KVFERRY_REQUIRE(batch.heads <= kernels::kMaxRowBytes, "a row is wider than the limit of 1 GiB");
    for (int64_t layer = 0; layer < batch.layers; ++layer) {
      pairs.push_back({plane(batch.source, layer), plane(batch.destination, layer),
                       batch.source.page_size, batch.destination.page_size, batch.head_bytes,
                       static_cast<int>(batch.heads)});
    }
  }
  return kernels::batch_planes(pairs);
}

Memory memory_of(const Tensor& tensor, const Tensor& other) {
  return {tensor.device, !tensor.device.is_cuda() && other.device.is_cuda() &&
                             gpu::is_gpu_addressable(tensor.data)};
}

kernels::ListedRoutes checked_routes(const SlotPairs& pairs, int32_t source_capacity,
                                     int32_t destination_capacity) {
  return {{{pairs.sources.data(), 1, true}, source_capacity, pairs.negative},
          {{pairs.destinations.data(), 1, true}, destination_capacity, pairs.negative}};
}

/// A set of slots that is emptied in the time that it took to fill.
class SlotSet {
 public:
  explicit SlotSet(int32_t capacity) : present_(static_cast<size_t>(capacity)) {}

  bool contains(int32_t slot) const { return present_[static_cast<size_t>(slot)]; }
  std::span<const int32_t> in_order() const { return slots_; }

  void add(int32_t slot) {
    present_[static_cast<size_t>(slot)] = true;
    slots_.push_back(slot);
  }

  void clear() {
    for (const int32_t slot : slots_) present_[static_cast<size_t>(slot)] = false;
    slots_.clear();
  }

 private:
  std::vector<bool> present_;
  std::vector<int32_t> slots_;
};

}  // namespace

bool ListedCopy::is_direct() const {
  return source.device == destination.device || source.pinned || destination.pinned;
}

void ListedCopy::run(const CallContext& call, const kernels::ListedRoutes& routes,
                     int64_t tokens) const {
  gpu::Executor executor = call.executor();
  if (executor.max_sms == 0 && source.device != destination.device) executor.max_sms = kHostLinkSms;
  run_batches(batches, conversion, routes, tokens, executor);
}

void ListedCopy::run(const CurrentStream& current_stream, std::span<const int32_t> source_slots,
                     std::span<const int32_t> destination_slots, int max_sms,
                     const char* slots_name) const {
  const int64_t tokens = std::ssize(source_slots);
  if (tokens == 0 || batches.empty()) return;
  if (is_direct()) {
    CallContext call(current_stream, device());
    call.limit_sms(max_sms);
    run(call, {call.slots(source_slots, slots_name), call.slots(destination_slots, slots_name)},
        tokens);
    return;
  }

  // The second half would write what the first had left out.
  std::vector<int32_t> from;
  std::vector<int32_t> to;
  for (int64_t token = 0; token < tokens; ++token) {
    if (source_slots[token] < 0 || destination_slots[token] < 0) continue;
    from.push_back(source_slots[token]);
    to.push_back(destination_slots[token]);
  }
  const int64_t moving = std::ssize(from);
  if (moving == 0) return;

  const BounceBuffer bounce(*this, slots_name);
  const int64_t step = std::clamp<int64_t>(kBounceBytes / bounce.token_bytes(), 1, moving);
  const auto dense = std::make_unique_for_overwrite<std::byte[]>(step * bounce.token_bytes());
  for (int64_t first = 0; first < moving; first += step) {
    const int64_t count = std::min(step, moving - first);
    bounce.gather({current_stream, source.device}, std::span(from).subspan(first, count),
                  dense.get());
    bounce.scatter({current_stream, destination.device}, std::span(to).subspan(first, count),
                   dense.get());
  }
}

std::vector<int64_t> read_indices(const CurrentStream& current_stream, const Tensor& tensor) {
  kernels::Indices indices = tensor.as_indices();
  std::vector<int64_t> downloaded;
  if (tensor.device.is_cuda() && !tensor.empty()) {
    const CallContext call(current_stream, tensor.device);
    const Stream stream = call.executor().stream;
    call.refuse_capture(tensor.name);
    downloaded.resize(kernels::divide_up(tensor.span_bytes(), sizeof(int64_t)));
    gpu::memcpy_async(downloaded.data(), tensor.data, tensor.span_bytes(), stream);
    gpu::synchronize(stream);
    indices.data = downloaded.data();
  }
  std::vector<int64_t> values(tensor.numel());
  for (int64_t position = 0; position < std::ssize(values); ++position) {
    values[position] = indices[position];
  }
  return values;
}

SlotPairs read_mapping(const CurrentStream& current_stream, const Tensor& block_mapping,
                       kernels::Negative negative) {
  SlotPairs pairs{.source_name = block_mapping.name,
                  .destination_name = block_mapping.name,
                  .negative = negative};
  if (block_mapping.empty()) return pairs;
  block_mapping.require_shape({kAny, 2}, "pairs, 2");
  pairs.sources = read_indices(current_stream, block_mapping.select(1, 0));
  pairs.destinations = read_indices(current_stream, block_mapping.select(1, 1));
  return pairs;
}

OrderedCopy::Overlap OrderedCopy::overlap_of(const Rows& source, const Rows& destination) {
  const auto end_of = [](const Rows& rows) {
    const auto last = static_cast<int64_t>(rows.capacity - 1);
    return rows.row.data + last / rows.page_size * rows.page_stride +
           (rows.page_size - 1) * rows.token_stride + rows.row.span_bytes();
  };
  if (source.row.device != destination.row.device || source.capacity == 0 ||
      destination.capacity == 0 || end_of(source) <= destination.row.data ||
      end_of(destination) <= source.row.data) {
    return Overlap::kNone;
  }
  const auto layout = [](const Rows& rows) {
    return std::tie(rows.row.data, rows.row.dtype, rows.row.axes, rows.page_size, rows.page_stride,
                    rows.token_stride);
  };
  return layout(source) == layout(destination) ? Overlap::kSlotForSlot : Overlap::kUnknown;
}

void OrderedCopy::add(const Rows& source, const Rows& destination) {
  const Group wanted{
      {memory_of(source.row, destination.row), memory_of(destination.row, source.row),
       conversion_between(source.row, destination.row)},
      static_cast<int32_t>(source.capacity),
      static_cast<int32_t>(destination.capacity),
      overlap_of(source, destination)};
  const auto key = [](const Group& group) {
    const ListedCopy& listed = group.listed;
    return std::tie(listed.source, listed.destination, listed.conversion.from, listed.conversion.to,
                    group.source_capacity, group.destination_capacity, group.overlap);
  };
  auto group = std::find_if(groups_.begin(), groups_.end(),
                            [&](const Group& candidate) { return key(candidate) == key(wanted); });
  if (group == groups_.end()) group = groups_.insert(group, wanted);
  pair_rows(source, destination, group->listed.batches);
}

void OrderedCopy::run(const CurrentStream& current_stream, const SlotPairs& pairs) const {
  const int64_t count = require_in_range(pairs.source_name, std::ssize(pairs.sources), 0);
  for (const Group& group : groups_) {
    require_in_bounds(checked_routes(pairs, group.source_capacity, group.destination_capacity),
                      count, pairs.source_name, pairs.destination_name);
  }
  for (Group group : groups_) {
    ListedCopy& listed = group.listed;
    if (listed.conversion.keeps_bits()) listed.batches = rebatched(listed.batches);
    run_in_rounds(current_stream, group, pairs);
  }
}

// A round is a stretch of pairs that do not depend on each other. Usually all are one round.
void OrderedCopy::run_in_rounds(const CurrentStream& current_stream, const Group& group,
                                const SlotPairs& pairs) {
  const auto routes = checked_routes(pairs, group.source_capacity, group.destination_capacity);
  const int32_t capacity = std::max(group.source_capacity, group.destination_capacity);
  SlotSet read(capacity);
  SlotSet written(capacity);
  const auto run_round = [&] {
    group.listed.run(current_stream, read.in_order(), written.in_order(), 0, pairs.source_name);
    read.clear();
    written.clear();
  };

  const bool in_place = group.overlap == Overlap::kSlotForSlot;
  for (int32_t pair = 0; pair < std::ssize(pairs.sources); ++pair) {
    const auto [source, destination] = routes(pair);
    if (in_place && source == destination) continue;
    if (written.contains(destination) || group.overlap == Overlap::kUnknown ||
        (in_place && (written.contains(source) || read.contains(destination)))) {
      run_round();
    }
    read.add(source);
    written.add(destination);
  }
  run_round();
}

}  // namespace kvferry::ops
