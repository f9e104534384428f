#include "kernels/copy/planes.h"

#include <algorithm>

#include "base/require.h"

namespace kvferry::kernels {
namespace {

Planes shaped_like(const Plane& plane, int64_t page_size) {
  return {.page_size = page_size,
          .page_stride = plane.page_stride,
          .token_stride = plane.token_stride,
          .head_stride = plane.head_stride};
}

bool has_shape(const Planes& planes, const Plane& plane, int64_t page_size) {
  return planes.page_size == page_size && planes.page_stride == plane.page_stride &&
         planes.token_stride == plane.token_stride && planes.head_stride == plane.head_stride;
}

bool has_shape(const PlaneBatch& batch, const PlanePair& pair) {
  return batch.heads == pair.heads && batch.head_bytes == pair.head_bytes &&
         has_shape(batch.source, pair.source, pair.source_page_size) &&
         has_shape(batch.destination, pair.destination, pair.destination_page_size);
}

/// Evenly spaced planes need no list, which leaves a launch more room for those that do.
void drop_even_list(Planes& planes) {
  const std::vector<uint64_t>& list = planes.list;
  const uint64_t step = list.size() > 1 ? list[1] - list[0] : 0;
  const auto uneven = [step](uint64_t first, uint64_t second) { return second - first != step; };
  if (std::adjacent_find(list.begin(), list.end(), uneven) != list.end()) return;
  planes.origin = list[0];
  planes.layer_stride = static_cast<int64_t>(step);
  planes.list.clear();
}

}  // namespace

std::vector<PlaneBatch> batch_planes(std::span<const PlanePair> pairs) {
  std::vector<PlaneBatch> batches;
  for (const PlanePair& pair : pairs) {
    auto batch = std::find_if(batches.begin(), batches.end(), [&](const PlaneBatch& candidate) {
      return has_shape(candidate, pair);
    });
    if (batch == batches.end()) {
      batch = batches.insert(
          batch, {.source = shaped_like(pair.source, pair.source_page_size),
                  .destination = shaped_like(pair.destination, pair.destination_page_size),
                  .layers = 0,
                  .heads = pair.heads,
                  .head_bytes = pair.head_bytes});
    }
    batch->source.list.push_back(reinterpret_cast<uint64_t>(pair.source.base));
    batch->destination.list.push_back(reinterpret_cast<uint64_t>(pair.destination.base));
    ++batch->layers;
  }
  for (PlaneBatch& batch : batches) {
    drop_even_list(batch.source);
    drop_even_list(batch.destination);
  }
  return batches;
}

RowShape::RowShape(const PlaneBatch& batch) {
  KVFERRY_REQUIRE(batch.head_bytes <= 0 || batch.heads <= kMaxRowBytes / batch.head_bytes,
                  "a row of {} x {} bytes is wider than the limit of 1 GiB", batch.heads,
                  batch.head_bytes);
  const bool adjacent = batch.source.head_stride == batch.head_bytes &&
                        batch.destination.head_stride == batch.head_bytes;
  if (adjacent || batch.heads == 1) {
    pieces = 1;
    piece_bytes = static_cast<uint32_t>(batch.row_bytes());
  } else {
    pieces = static_cast<uint32_t>(batch.heads);
    piece_bytes = static_cast<uint32_t>(batch.head_bytes);
  }
}

}  // namespace kvferry::kernels
