#pragma once

#include <cstddef>
#include <cstdint>

#include "kvferry/copy.h"

// kvferry/copy.h for callers that already know where their memory is.

namespace kvferry::ops {

struct PlacedSlots {
  Slots slots;
  Device device;
};

struct Staging {
  const std::byte* data;
  size_t bytes;
  Device device;
};

enum class Direction : uint8_t { kGather, kScatter };

void copy_staged(Direction direction, const KvCache& cache, const PlacedSlots& slots,
                 const Staging& staging, const CopyOptions& options);

void copy_between(const KvCache& src, const PlacedSlots& src_slots, const KvCache& dst,
                  const PlacedSlots& dst_slots, const CopyOptions& options);

}  // namespace kvferry::ops
