#include "core/ledger.h"

#include <algorithm>
#include <new>
#include <stdexcept>
#include <string>

namespace kvferry::core {
namespace {

enum Use : uint8_t { kFree, kOneReader, kSeveralReaders, kWriter };

constexpr uint32_t kSlotsPerByte = 4;
constexpr int64_t kPageBytes = 4096;
constexpr int64_t kMostTouchedBytes = int64_t{16} << 20;
constexpr size_t kLookAhead = 48;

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

/// Whether the slots from `position` on are those of one byte, as most are in pages of 4 or more.
inline bool fills_byte(std::span<const int32_t> slots, size_t position) {
  if (position + kSlotsPerByte > slots.size()) return false;
  const int32_t* const next = &slots[position];
  // The first test is one that scattered slots fail predictably.
  return (next[0] ^ next[3]) == 3 && next[0] % kSlotsPerByte == 0 && next[1] == next[0] + 1 &&
         next[2] == next[0] + 2;
}

void prefetch_ahead(const uint8_t* uses, std::span<const int32_t> slots, size_t position) {
  if (position + kLookAhead >= slots.size()) return;
  __builtin_prefetch(uses + std::max(slots[position + kLookAhead], 0) / kSlotsPerByte, 1);
}

template <typename Item>
Item* allocate_zeroed(int64_t count) {
  void* const memory = std::calloc(static_cast<size_t>(count), sizeof(Item));
  if (memory == nullptr) throw std::bad_alloc();
  return static_cast<Item*>(memory);
}

}  // namespace

Ledger::Ledger(int64_t num_slots)
    : uses_(allocate_zeroed<uint8_t>(num_slots / kSlotsPerByte + 1), &std::free),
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
  size_t taken = 0;
  for (; taken < slots.size(); ++taken) {
    prefetch_ahead(uses, slots, taken);
    const int32_t slot = slots[taken];
    if (slot < 0) continue;
    uint8_t& byte = uses[slot / kSlotsPerByte];
    if (fills_byte(slots, taken) && byte == all(kFree)) {
      byte = all(first_use);
      newly_claimed += kSlotsPerByte;
      taken += kSlotsPerByte - 1;
      continue;
    }
    Entry entry(uses, slot);
    if (entry.use() == kFree) {
      entry.set(first_use);
      ++newly_claimed;
      continue;
    }
    if (access == Access::kWrite || entry.use() == kWriter) break;
    int32_t& readers = readers_.get()[slot];
    readers = entry.use() == kOneReader ? 2 : readers + 1;
    entry.set(kSeveralReaders);
  }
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
  for (size_t position = 0; position < slots.size(); ++position) {
    prefetch_ahead(uses, slots, position);
    const int32_t slot = slots[position];
    if (slot < 0) continue;
    uint8_t& byte = uses[slot / kSlotsPerByte];
    if (fills_byte(slots, position) && (byte == all(kOneReader) || byte == all(kWriter))) {
      byte = all(kFree);
      freed += kSlotsPerByte;
      position += kSlotsPerByte - 1;
      continue;
    }
    Entry entry(uses, slot);
    if (entry.use() != kSeveralReaders) {
      entry.set(kFree);
      ++freed;
    } else if (--readers_.get()[slot] == 1) {
      entry.set(kOneReader);
    }
  }
  claimed_ -= freed;
}

int64_t Ledger::claimed() const {
  const std::lock_guard lock(mutex_);
  return claimed_;
}

}  // namespace kvferry::core
