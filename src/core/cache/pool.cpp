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
  check_rank("tp", layout.tp_rank, layout.tp_size);
  check_rank("cp", layout.cp_rank, layout.cp_size);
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

void Pool::claim(const Blocks& slots, Access access) {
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

void Pool::check_neighbours(const Blocks& slots, Access access) const {
  const std::lock_guard lock(fork_mutex());
  for (const auto& [other, maps] : neighbours_) {
    if (other->claimed() == 0) continue;
    slots.for_each_block([&, &other = other, &maps = maps](int32_t /*position*/, Range run) {
      for (const SlotMap& map : maps) {
        const std::optional<Access> use =
            other->ledger_.conflict(map(run, other->num_slots_), access);
        KVFERRY_REQUIRE(
            !use,
            "the memory of slot{} {} is being {} by a pending transfer, through another "
            "cache or group over the same tensors",
            run.size() > 1 ? "s" : "", RangeSet(run).to_string(),
            use == Access::kWrite ? "written" : "read");
      }
    });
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

}  // namespace core

KvCache::KvCache(CacheLayout layout) : pool_(std::make_shared<core::Pool>(std::move(layout))) {}

const CacheLayout& KvCache::layout() const { return pool_->layout(); }

int64_t KvCache::num_slots() const { return pool_->num_slots(); }

int64_t KvCache::claimed_slots() const { return pool_->claimed(); }

}  // namespace kvferry
