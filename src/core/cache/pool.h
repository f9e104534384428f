#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "core/cache/ledger.h"
#include "core/cache/overlap.h"
#include "kvferry/cache.h"
#include "kvferry/slots.h"

namespace kvferry::core {

/// What the copies of one KvCache share: a checked layout and the ledger. Safe to use from any
/// thread. Its checks throw std::invalid_argument.
class Pool {
 public:
  explicit Pool(CacheLayout layout);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  static Pool& of(const KvCache& cache) { return *cache.pool_; }

  const CacheLayout& layout() const { return layout_; }
  int64_t num_slots() const { return num_slots_; }

  /// A caller's slots as the engine keeps them, less the first `skip`. None of the others may lie
  /// outside the pool.
  Blocks checked(Slots slots, int64_t skip = 0) const;
  /// How many tokens that is without a skip.
  static int32_t count_tokens(Slots slots);

  /// Claims all of the slots or none. Claims made through other caches over the same memory count.
  void claim(const Blocks& slots, Access access);
  void release(const Blocks& slots) { ledger_.release(slots); }
  int64_t claimed() const { return ledger_.claimed(); }

  /// No write may change another slot, head or plane, but for planes that are the very same.
  void check_writable() const;

  /// The pool is where the layout says for as long as this word of its framework's keeps its value.
  /// Call it before the pool is shared.
  void anchor(const uintptr_t* word) { anchors_.emplace_back(word, *word); }
  void check_unmoved() const;

 private:
  /// Guarded by `fork_mutex`.
  static std::set<Pool*>& all();
  void check_neighbours(const Blocks& slots, Access access) const;

  CacheLayout layout_;
  int64_t num_slots_;
  Ledger ledger_;
  std::optional<std::string> overlap_;
  std::vector<std::pair<const uintptr_t*, uintptr_t>> anchors_;
  /// The pools that have bytes in common with this one. Guarded by `fork_mutex`.
  std::map<Pool*, std::vector<SlotMap>> neighbours_;
  std::atomic<bool> has_neighbours_ = false;
};

}  // namespace kvferry::core
