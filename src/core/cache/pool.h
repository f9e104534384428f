#pragma once

#include <cstdint>
#include <vector>

#include "core/cache/ledger.h"
#include "kvferry/cache.h"
#include "kvferry/slots.h"

namespace kvferry::core {

/// What the copies of one KvCache share: a checked layout and the ledger.
class Pool {
 public:
  explicit Pool(CacheLayout layout);

  static Pool& of(const KvCache& cache) { return *cache.pool_; }

  const CacheLayout& layout() const { return layout_; }
  int64_t num_slots() const { return num_slots_; }
  Ledger& ledger() { return ledger_; }

  /// A caller's slots as the engine keeps them, with -1 for every negative one and for the first
  /// `skip`. Throws std::invalid_argument if another lies outside the pool.
  std::vector<int32_t> checked(Slots slots, size_t skip = 0) const;

 private:
  CacheLayout layout_;
  int64_t num_slots_;
  Ledger ledger_;
};

}  // namespace kvferry::core
