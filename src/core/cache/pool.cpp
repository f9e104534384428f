#include "core/cache/pool.h"

#include <algorithm>

#include "base/limits.h"
#include "base/require.h"
#include "base/text.h"
#include "core/cache/shard.h"

namespace kvferry {
namespace core {
namespace {

void complete_part(Part& part, const CacheLayout& layout) {
  const std::string name = quote(part.name);
  KVFERRY_REQUIRE(part.page_size > 0 && part.num_pages > 0,
                  "part {} has no slots: {} pages of {} tokens", name, part.num_pages,
                  part.page_size);
  KVFERRY_REQUIRE(part.num_pages <= kMaxSlots / part.page_size,
                  "part {} has {} pages of {} tokens; the limit is {} slots", name, part.num_pages,
                  part.page_size, kMaxSlots);
  KVFERRY_REQUIRE(part.heads > 0 && part.heads <= kMaxHeads,
                  "part {} has {} heads; it needs 1 to {}", name, part.heads, kMaxHeads);
  for (const auto& [layer, plane] : part.planes) {
    KVFERRY_REQUIRE(plane.base != nullptr, "part {} has a null address in layer {}", name, layer);
  }
  if (part.total_heads == 0) part.total_heads = part.heads * layout.tp_size;
}

CacheLayout completed(CacheLayout layout) {
  check_tp_rank(layout.tp_rank, layout.tp_size);
  int last_layer = 0;
  for (Part& part : layout.parts) {
    complete_part(part, layout);
    if (!part.planes.empty()) last_layer = std::max(last_layer, part.planes.rbegin()->first);
  }
  if (layout.total_layers == 0) layout.total_layers = std::min(last_layer, kMaxLayers) + 1;
  check_shape(shape_of("", layout));

  for (const Part& part : layout.parts) {
    if (part.planes.empty()) continue;
    const int expected = heads_of(layout.tp_rank, layout.tp_size, part.total_heads).size();
    KVFERRY_REQUIRE(
        part.heads == expected,
        "part {} has {} heads, but with total_heads={} and tp_size={}, rank {} holds {}",
        quote(part.name), part.heads, part.total_heads, layout.tp_size, layout.tp_rank, expected);
  }
  return layout;
}

int64_t common_slots(const CacheLayout& layout) {
  int64_t slots = kMaxSlots;
  for (const Part& part : layout.parts) slots = std::min(slots, part.num_pages * part.page_size);
  return slots;
}

template <typename Slot>
void narrow(std::span<const Slot> slots, size_t skip, int64_t num_slots, int32_t* out) {
  // No exit from the loop, so that it vectorises: this runs on the scheduler's thread.
  Slot greatest = -1;
  for (size_t i = skip; i < slots.size(); ++i) {
    greatest = std::max(greatest, slots[i]);
    out[i] = static_cast<int32_t>(std::max<Slot>(slots[i], -1));
  }
  KVFERRY_REQUIRE(greatest < num_slots, "slot {} is out of range: the cache has {} slots", greatest,
                  num_slots);
}

}  // namespace

Pool::Pool(CacheLayout layout)
    : layout_(completed(std::move(layout))),
      num_slots_(common_slots(layout_)),
      ledger_(num_slots_) {}

std::vector<int32_t> Pool::checked(Slots slots, size_t skip) const {
  KVFERRY_REQUIRE(slots.size() <= kMaxTokens, "{} tokens are more than the limit of {}",
                  slots.size(), kMaxTokens);
  std::vector<int32_t> result(slots.size(), -1);
  if (slots.is_int64()) {
    narrow<int64_t>({static_cast<const int64_t*>(slots.data()), slots.size()}, skip, num_slots_,
                    result.data());
  } else {
    narrow<int32_t>({static_cast<const int32_t*>(slots.data()), slots.size()}, skip, num_slots_,
                    result.data());
  }
  return result;
}

}  // namespace core

KvCache::KvCache(CacheLayout layout) : pool_(std::make_shared<core::Pool>(std::move(layout))) {}

const CacheLayout& KvCache::layout() const { return pool_->layout(); }

int64_t KvCache::num_slots() const { return pool_->num_slots(); }

int64_t KvCache::claimed_slots() const { return pool_->ledger().claimed(); }

}  // namespace kvferry
