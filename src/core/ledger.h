#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <span>

namespace kvferry::core {

enum class Access : uint8_t { kRead, kWrite };

/// Which slots of one pool are in use: many transfers may read a slot, one may write it, and never
/// both. Safe to use from any thread.
class Ledger {
 public:
  explicit Ledger(int64_t num_slots);

  /// Claims all of `slots`, or throws std::invalid_argument and claims none. They are below the
  /// pool's size; negative ones are passed over.
  void claim(std::span<const int32_t> slots, Access access);
  void release(std::span<const int32_t> slots, Access access);

  int64_t claimed() const;

 private:
  static constexpr int32_t kWriter = -1;

  void release_locked(std::span<const int32_t> slots, Access access);

  mutable std::mutex mutex_;
  // Per slot, the number of readers or kWriter. From calloc, so a huge pool costs little up
  // front.
  std::unique_ptr<int32_t, decltype(&std::free)> users_;
  int64_t claimed_ = 0;
};

}  // namespace kvferry::core
