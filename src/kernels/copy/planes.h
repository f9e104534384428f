#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/index/divisor.h"
#include "kernels/portable.h"
#include "kvferry/cache.h"

// Where a copy's planes come from.

namespace kvferry::kernels {

/// Some heads of one plane and their place in another. Both bases point at the first head moved.
struct PlanePair {
  Plane source;
  Plane destination;
  int64_t source_page_size = 1;
  int64_t destination_page_size = 1;
  int64_t head_bytes = 0;
  int heads = 1;
};

/// The planes of several layers that differ only in where they start. Layer `l` starts at
/// `origin + l * layer_stride`, plus `table[l]` or `list[l]` if there is one. Strides are in bytes.
struct Planes {
  uint64_t origin = 0;
  int64_t layer_stride = 0;
  /// Addresses in memory that whoever runs the copy can read. A GPU reads them when it runs.
  const uint64_t* table = nullptr;
  /// Addresses that the call itself reads.
  std::vector<uint64_t> list = {};
  int64_t page_size = 1;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
};

/// What a copy moves for each token: in each of `layers` planes, a row of `heads` pieces.
struct PlaneBatch {
  Planes source;
  Planes destination;
  int64_t layers = 1;
  int64_t heads = 1;
  int64_t head_bytes = 0;

  int64_t row_bytes() const { return heads * head_bytes; }
};

/// The widest row, which keeps positions within a row to 32 bits.
inline constexpr int64_t kMaxRowBytes = int64_t{1} << 30;

/// Gathers pairs of one shape into a batch each.
std::vector<PlaneBatch> batch_planes(std::span<const PlanePair> pairs);

/// A row as both back ends walk it: heads that are adjacent on both sides are one piece.
/// Several pieces lie a head's stride apart.
struct RowShape {
  RowShape() = default;
  explicit RowShape(const PlaneBatch& batch);

  uint32_t pieces = 0;
  uint32_t piece_bytes = 0;
};

/// Maps a slot to its row's distance from the start of a plane.
class RowOffsets {
 public:
  RowOffsets() = default;
  explicit RowOffsets(const Planes& planes)
      : token_stride_(planes.token_stride),
        page_gap_(planes.page_stride - planes.page_size * planes.token_stride),
        page_size_(planes.page_size) {}

  KVFERRY_HOST_DEVICE int64_t operator[](int32_t slot) const {
    const auto row = static_cast<uint32_t>(slot);
    return row * token_stride_ + row / page_size_ * page_gap_;
  }

 private:
  int64_t token_stride_ = 0;
  int64_t page_gap_ = 0;
  Divisor page_size_;
};

}  // namespace kvferry::kernels
