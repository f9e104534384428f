#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <optional>

#include "core/cache/blocks.h"

namespace kvferry::core {

enum class Access : uint8_t { kRead, kWrite };

/// Which slots of one pool are in use: many transfers may read a slot, one may write it, and never
/// both. Safe to use from any thread.
class Ledger {
 public:
  explicit Ledger(int64_t num_slots);

  /// Claims all of `slots`, or throws std::invalid_argument and claims none. They are below the
  /// pool's size.
  void claim(const Blocks& slots, Access access);
  void release(const Blocks& slots);

  /// In a forked child, where the claims of the parent would never end.
  void forget();

  /// How a slot of the range is in use, if that is in the way of `access`.
  std::optional<Access> conflict(Range slots, Access access) const;
  int64_t claimed() const;

 private:
  /// From calloc, so a huge pool costs little up front.
  template <typename Item>
  using Zeroed = std::unique_ptr<Item, decltype(&std::free)>;

  void release_locked(const Blocks& slots);

  const int64_t num_slots_;
  mutable std::mutex mutex_;
  // Two bits a slot. Callers claim and the node's thread releases, so each cache line that a
  // request touches crosses between cores twice.
  Zeroed<uint64_t> uses_;
  // By slot, and kept only while several read it.
  Zeroed<int32_t> readers_;
  int64_t claimed_ = 0;
};

}  // namespace kvferry::core
