#include "core/cache/ledger.h"

#include <algorithm>
#include <array>
#include <new>
#include <stdexcept>
#include <string>

namespace kvferry::core {
namespace {

enum Use : uint8_t { kFree, kOneReader, kSeveralReaders, kWriter };

constexpr uint32_t kSlotsPerByte = 4;
constexpr int64_t kPageBytes = 4096;
constexpr int64_t kMostTouchedBytes = int64_t{16} << 20;
constexpr size_t kLookAhead = 128;

/// One slot's two bits.
class Entry {
 public:
  Entry(uint8_t* uses, int32_t slot)
      : byte_(uses[static_cast<uint32_t>(slot) / kSlotsPerByte]),
        shift_(static_cast<uint32_t>(slot) % kSlotsPerByte * 2),
        use_(static_cast<Use>(byte_ >> shift_ & 3U)) {}

  Use use() const { return use_; }
  void set(Use use) { byte_ ^= (use_ ^ use) << shift_; }

 private:
  uint8_t& byte_;
  uint32_t shift_;
  Use use_;
};

/// A byte all of whose slots have this use.
constexpr uint8_t all(Use use) { return use * 0b01010101; }

/// As many slots as share a byte.
using Quartet = std::array<int32_t, kSlotsPerByte>;

/// Whether the slots are those of one byte, as most are in pages of 4 or more.
bool fills_byte(const Quartet& slots) {
  // The first test is one that scattered slots fail predictably.
  return (slots[0] ^ slots[3]) == 3 && slots[0] % kSlotsPerByte == 0 && slots[0] >= 0 &&
         slots[1] == slots[0] + 1 && slots[2] == slots[0] + 2;
}

/// Inlined, or GCC takes a function that only prefetches for one without effect, and drops it.
[[gnu::always_inline]] inline void prefetch(const uint8_t* uses, int32_t slot) {
  __builtin_prefetch(uses + static_cast<uint32_t>(std::max(slot, 0)) / kSlotsPerByte, 1);
}

/// Offers `on_byte` each byte that a quartet fills, and gives `on_slot` the slots of all others and
/// of those that it declines. Returns how many slots came before the first that `on_slot` refused.
template <typename OnByte, typename OnSlot>
size_t walk(uint8_t* uses, std::span<const int32_t> slots, OnByte on_byte, OnSlot on_slot) {
  size_t position = 0;
  for (; position + kSlotsPerByte <= slots.size(); position += kSlotsPerByte) {
    // Read before any store, which might alias them for all that compiler and processor know.
    const Quartet next{slots[position], slots[position + 1], slots[position + 2],
                       slots[position + 3]};
    const size_t ahead = std::min(position + kLookAhead, slots.size() - kSlotsPerByte);
    if (fills_byte(next) && on_byte(uses[next[0] / kSlotsPerByte])) {
      prefetch(uses, slots[ahead]);
      continue;
    }
#pragma GCC unroll 4
    for (size_t index = 0; index < kSlotsPerByte; ++index) prefetch(uses, slots[ahead + index]);
#pragma GCC unroll 4
    for (size_t index = 0; index < kSlotsPerByte; ++index) {
      if (next[index] >= 0 && !on_slot(next[index])) return position + index;
    }
  }
  for (; position < slots.size(); ++position) {
    if (slots[position] >= 0 && !on_slot(slots[position])) break;
  }
  return position;
}

template <typename Item>
Item* allocate_zeroed(int64_t count) {
  void* const memory = std::calloc(static_cast<size_t>(count), sizeof(Item));
  if (memory == nullptr) throw std::bad_alloc();
  return static_cast<Item*>(memory);
}

}  // namespace

Ledger::Ledger(int64_t num_slots)
    : num_slots_(num_slots),
      uses_(allocate_zeroed<uint8_t>(num_slots / kSlotsPerByte + 1), &std::free),
      readers_(allocate_zeroed<int32_t>(num_slots), &std::free) {
  // Page faults would otherwise be most of a scheduler's first calls.
  volatile uint8_t* const uses = uses_.get();
  const int64_t touched_bytes = std::min(num_slots / kSlotsPerByte, kMostTouchedBytes);
  for (int64_t byte = 0; byte < touched_bytes; byte += kPageBytes) uses[byte] = 0;
}

void Ledger::claim(std::span<const int32_t> slots, Access access) {
  const std::lock_guard lock(mutex_);
  uint8_t* const uses = uses_.get();
  const Use first_use = access == Access::kWrite ? kWriter : kOneReader;
  int64_t newly_claimed = 0;
  const auto take_byte = [&](uint8_t& byte) {
    if (byte != all(kFree)) return false;
    byte = all(first_use);
    newly_claimed += kSlotsPerByte;
    return true;
  };
  const auto take_slot = [&](int32_t slot) {
    Entry entry(uses, slot);
    if (entry.use() == kFree) [[likely]] {
      entry.set(first_use);
      ++newly_claimed;
      return true;
    }
    if (access == Access::kWrite || entry.use() == kWriter) return false;
    int32_t& readers = readers_.get()[slot];
    readers = entry.use() == kOneReader ? 2 : readers + 1;
    entry.set(kSeveralReaders);
    return true;
  };
  const size_t taken = walk(uses, slots, take_byte, take_slot);
  claimed_ += newly_claimed;
  if (taken == slots.size()) return;

  release_locked(slots.first(taken));
  const Use use = Entry(uses, slots[taken]).use();
  const char* const cause = use == kFree     ? " is repeated"
                            : use == kWriter ? " is being written by a pending transfer"
                                             : " is being read by a pending transfer";
  throw std::invalid_argument("slot " + std::to_string(slots[taken]) + cause);
}

void Ledger::release(std::span<const int32_t> slots) {
  const std::lock_guard lock(mutex_);
  release_locked(slots);
}

void Ledger::release_locked(std::span<const int32_t> slots) {
  uint8_t* const uses = uses_.get();
  int64_t freed = 0;
  const auto free_byte = [&](uint8_t& byte) {
    if (byte != all(kOneReader) && byte != all(kWriter)) return false;
    byte = all(kFree);
    freed += kSlotsPerByte;
    return true;
  };
  const auto free_slot = [&](int32_t slot) {
    Entry entry(uses, slot);
    if (entry.use() != kSeveralReaders) [[likely]] {
      entry.set(kFree);
      ++freed;
    } else if (--readers_.get()[slot] == 1) {
      entry.set(kOneReader);
    }
    return true;
  };
  walk(uses, slots, free_byte, free_slot);
  claimed_ -= freed;
}

void Ledger::forget() {
  if (!mutex_.try_lock() || claimed_ > 0)
    std::fill_n(uses_.get(), num_slots_ / kSlotsPerByte + 1, 0);
  claimed_ = 0;
  std::construct_at(&mutex_);  // a thread that the child lacks may have held it
}

std::optional<Access> Ledger::conflict(Range slots, Access access) const {
  const std::lock_guard lock(mutex_);
  for (int32_t slot = slots.begin; slot < slots.end; ++slot) {
    const Use use = Entry(uses_.get(), slot).use();
    if (use == kWriter) return Access::kWrite;
    if (use != kFree && access == Access::kWrite) return Access::kRead;
  }
  return std::nullopt;
}

int64_t Ledger::claimed() const {
  const std::lock_guard lock(mutex_);
  return claimed_;
}

}  // namespace kvferry::core
