#include "core/cache/pool.h"

#include <algorithm>
#include <set>

#include "base/fork.h"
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

std::set<Pool*>& Pool::all() {
  // Never destroyed: a pool may outlast static destructors.
  static auto* const kPools = [] {
    on_fork([] {
      for (Pool* const pool : all()) pool->ledger_.forget();
    });
    return new std::set<Pool*>;
  }();
  return *kPools;
}

Pool::Pool(CacheLayout layout)
    : layout_(completed(std::move(layout))),
      num_slots_(common_slots(layout_)),
      ledger_(num_slots_),
      overlap_(find_overlap(layout_)) {
  const std::lock_guard lock(fork_mutex());
  for (Pool* const other : all()) {
    if (other->layout_.device != layout_.device) continue;
    std::vector<SlotMap> maps = map_slots(layout_, other->layout_);
    if (maps.empty()) continue;
    neighbours_[other] = std::move(maps);
    other->neighbours_[this] = map_slots(other->layout_, layout_);
    has_neighbours_ = other->has_neighbours_ = true;
  }
  all().insert(this);
}

Pool::~Pool() {
  const std::lock_guard lock(fork_mutex());
  all().erase(this);
  for (const auto& [other, maps] : neighbours_) other->neighbours_.erase(this);
}

void Pool::claim(std::span<const int32_t> slots, Access access) {
  check_unmoved();
  // In this order, of two claims that race through different caches at least one sees the other.
  ledger_.claim(slots, access);
  try {
    if (has_neighbours_) check_neighbours(slots, access);
  } catch (...) {
    ledger_.release(slots);
    throw;
  }
}

void Pool::check_neighbours(std::span<const int32_t> slots, Access access) const {
  const std::lock_guard lock(fork_mutex());
  for (const auto& [other, maps] : neighbours_) {
    if (other->claimed() == 0) continue;
    for (size_t first = 0, end = 1; first < slots.size(); first = end++) {
      if (slots[first] < 0) continue;
      while (end < slots.size() && slots[end] == slots[end - 1] + 1) ++end;
      const Range run{slots[first], slots[end - 1] + 1};
      for (const SlotMap& map : maps) {
        const std::optional<Access> use =
            other->ledger_.conflict(map(run, other->num_slots_), access);
        KVFERRY_REQUIRE(!use,
                        "the memory of slots {} is being {} by a pending transfer, through another "
                        "cache or group over the same tensors",
                        RangeSet(run).to_string(), use == Access::kWrite ? "written" : "read");
      }
    }
  }
}

void Pool::check_writable() const {
  KVFERRY_REQUIRE(!overlap_, "this cache cannot be written: {}; check its strides", *overlap_);
}

void Pool::check_unmoved() const {
  for (const auto& [word, value] : anchors_) {
    KVFERRY_REQUIRE(__atomic_load_n(word, __ATOMIC_RELAXED) == value,
                    "a tensor's storage has moved since its KvCache was made, as share_memory_, "
                    "resize_ and set_ make it do; make the cache afterwards");
  }
}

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

int64_t KvCache::claimed_slots() const { return pool_->claimed(); }

}  // namespace kvferry
