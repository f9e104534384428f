#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/cache/ranges.h"
#include "kvferry/cache.h"

// Which bytes strided planes have in common. Planes may interleave without touching, as K and V do
// in a packed row, so comparing their first and last addresses would not do.

namespace kvferry::core {

/// Whether two planes are the very same bytes, slot for slot, as those of layers that share their
/// cache are.
bool is_same_plane(const Part& part, const Plane& plane, const Part& other_part,
                   const Plane& other);

/// Says which planes overlap themselves or, without being the same, each other.
std::optional<std::string> find_overlap(const CacheLayout& layout);

/// Which slots of another pool lie on the bytes of this one's. Page `p` here touches those pages
/// `q` there for which `q * to_stride - p * from_stride` is from `least` to `most`.
struct SlotMap {
  int64_t from_page_size = 1;
  int64_t to_page_size = 1;
  int64_t from_stride = 1;
  int64_t to_stride = 1;
  int64_t least = 0;
  int64_t most = 0;

  Range operator()(Range slots, int64_t to_slots) const;
  friend auto operator<=>(const SlotMap&, const SlotMap&) = default;
};

/// Empty if the pools have no byte in common. Exact where they are laid out alike; elsewhere a page
/// stands for all that lies between its first byte and its last.
std::vector<SlotMap> map_slots(const CacheLayout& from, const CacheLayout& to);

}  // namespace kvferry::core
