#include "ops/rows.h"

#include <algorithm>
#include <span>

#include "base/require.h"

namespace kvferry::ops {
namespace {

struct SharedAxis {
  int64_t size = 1;
  int64_t source_stride = 0;
  int64_t destination_stride = 0;
};

/// Of two rows with one shape, the axes that are left when neighbours have been merged.
class SharedAxes {
 public:
  SharedAxes(const Tensor& source, const Tensor& destination, int first) {
    for (int axis = first; axis < source.rank; ++axis) {
      SharedAxis next{source.size(axis), source.stride(axis), destination.stride(axis)};
      if (next.size == 1) continue;
      if (count_ > 0 && innermost().source_stride == next.size * next.source_stride &&
          innermost().destination_stride == next.size * next.destination_stride) {
        next.size *= take_innermost().size;
      }
      axes_[count_++] = next;
    }
  }

  int count() const { return count_; }
  const SharedAxis& innermost() const { return axes_[count_ - 1]; }
  SharedAxis take_innermost() { return count_ > 0 ? axes_[--count_] : SharedAxis{}; }
  std::span<const SharedAxis> all() const { return {axes_.data(), static_cast<size_t>(count_)}; }

 private:
  std::array<SharedAxis, Tensor::kMaxRank> axes_;
  int count_ = 0;
};

void require_matching(const Rows& source, const Rows& destination) {
  const Tensor& from = source.row;
  const Tensor& to = destination.row;
  const auto same_size = [](Axis a, Axis b) { return a.size == b.size; };
  KVFERRY_REQUIRE(std::equal(from.axes.begin(), from.axes.begin() + from.rank, to.axes.begin(),
                             to.axes.begin() + to.rank, same_size),
                  "the shapes differ: a slot of {} is {} and a slot of {} is {}", from.name,
                  from.shape(), to.name, to.shape());
  for (int axis = destination.table != nullptr ? 1 : 0; axis < to.rank; ++axis) {
    KVFERRY_REQUIRE(to.size(axis) <= 1 || to.stride(axis) > 0 || to.empty(),
                    "{} cannot be written: several of its elements share one address", to.name);
  }
}

kernels::Planes planes_of(const Rows& rows, int64_t layer_stride, int64_t head_stride) {
  return {.origin = reinterpret_cast<uint64_t>(rows.row.data),
          .layer_stride = layer_stride,
          .table = rows.table,
          .page_size = rows.page_size,
          .page_stride = rows.page_stride,
          .token_stride = rows.token_stride,
          .head_stride = head_stride};
}

/// A batch has two strided axes. Any more take a batch for each position.
void repeat_along(std::span<const SharedAxis> axes, kernels::PlaneBatch batch,
                  std::vector<kernels::PlaneBatch>& batches) {
  if (axes.empty()) {
    batches.push_back(std::move(batch));
    return;
  }
  for (int64_t position = 0; position < axes[0].size; ++position) {
    repeat_along(axes.subspan(1), batch, batches);
    batch.source.origin += axes[0].source_stride;
    batch.destination.origin += axes[0].destination_stride;
  }
}

}  // namespace

Rows Rows::by_slot(const Tensor& tensor, int slot_axis) {
  KVFERRY_REQUIRE(slot_axis < tensor.rank, "{} has shape {}, but its slots lie along dimension {}",
                  tensor.name, tensor.shape(), slot_axis);
  return {.row = tensor.select(slot_axis, 0),
          .page_stride = tensor.stride(slot_axis),
          .capacity = std::min(tensor.size(slot_axis), kernels::kMaxSlots)};
}

Rows Rows::by_page(const Tensor& tensor, int page_axis, int token_axis) {
  const int64_t page_size = std::max<int64_t>(tensor.size(token_axis), 1);
  KVFERRY_REQUIRE(tensor.size(page_axis) <= kernels::kMaxSlots / page_size,
                  "{} has more than {} slots", tensor.name, kernels::kMaxSlots);
  return {.row = tensor.select(token_axis, 0).select(page_axis, 0),
          .page_size = page_size,
          .page_stride = tensor.stride(page_axis),
          .token_stride = tensor.stride(token_axis),
          .capacity = tensor.size(page_axis) * tensor.size(token_axis)};
}

Rows Rows::within(const Tensor& tensor, const Spacing& spacing, std::initializer_list<Axis> row) {
  Rows rows = behind(tensor, nullptr, spacing, row);
  rows.row.data = tensor.data + spacing.offset;

  Tensor page = rows.row;
  page.axes[page.rank++] = {spacing.page_size, spacing.token_stride};
  const int64_t spare_bytes = tensor.span_bytes() - spacing.offset - page.span_bytes();
  KVFERRY_REQUIRE(spare_bytes >= 0 || tensor.empty(),
                  "{} has {} bytes, but with these sizes even its first page takes {}", tensor.name,
                  tensor.span_bytes(), spacing.offset + page.span_bytes());
  if (spare_bytes < 0) {
    rows.capacity = 0;
  } else if (spacing.page_stride > 0) {
    const int64_t pages = spare_bytes / spacing.page_stride + 1;
    rows.capacity = std::min(pages, kernels::kMaxSlots / spacing.page_size) * spacing.page_size;
  }
  return rows;
}

Rows Rows::behind(const Tensor& tensor, const uint64_t* addresses, const Spacing& spacing,
                  std::initializer_list<Axis> row) {
  Rows rows{.row = tensor.as_bytes(row),
            .page_size = spacing.page_size,
            .page_stride = spacing.page_stride,
            .token_stride = spacing.token_stride,
            .table = addresses};
  rows.row.data =
      reinterpret_cast<std::byte*>(spacing.offset);  // NOLINT(performance-no-int-to-ptr)
  return rows;
}

void pair_rows(const Rows& source, const Rows& destination,
               std::vector<kernels::PlaneBatch>& batches) {
  require_matching(source, destination);
  const Tensor& from = source.row;
  const Tensor& to = destination.row;
  if (from.span_bytes() == 0) return;

  const bool tabled = source.table != nullptr || destination.table != nullptr;
  SharedAxes axes(from, to, tabled ? 1 : 0);
  int64_t elements = 1;
  if (axes.count() > 0 && axes.innermost().source_stride == from.dtype.bytes() &&
      axes.innermost().destination_stride == to.dtype.bytes()) {
    elements = axes.take_innermost().size;
  }

  // The copy finishes a layer before it starts the next, and a token's heads before the next
  // token's. So an axis is taken for layers where that follows the order of both memories.
  const bool only_layers = !tabled && axes.count() == 1 &&
                           axes.innermost().source_stride > source.page_stride &&
                           axes.innermost().destination_stride > destination.page_stride;
  const SharedAxis heads = only_layers ? SharedAxis{} : axes.take_innermost();
  const SharedAxis layers =
      tabled ? SharedAxis{from.size(0), from.stride(0), to.stride(0)} : axes.take_innermost();

  repeat_along(
      axes.all(),
      {.source = planes_of(source, layers.source_stride, heads.source_stride),
       .destination = planes_of(destination, layers.destination_stride, heads.destination_stride),
       .layers = layers.size,
       .heads = heads.size,
       .head_bytes = elements * from.dtype.bytes()},
      batches);
}

kernels::Conversion conversion_between(const Tensor& source, const Tensor& destination,
                                       kernels::Scaling scaling) {
  if (source.dtype == destination.dtype && scaling == kernels::Scaling::kNone) return {};
  const auto from = source.dtype.element();
  const auto to = destination.dtype.element();
  KVFERRY_REQUIRE(from && to, "{} is {} and {} is {}: these cannot be converted or scaled",
                  source.name, source.dtype.name(), destination.name, destination.dtype.name());
  return {*from, *to, scaling};
}

}  // namespace kvferry::ops
