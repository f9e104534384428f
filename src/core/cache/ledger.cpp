#include "core/cache/ledger.h"

#include <algorithm>
#include <bit>
#include <new>
#include <stdexcept>
#include <string>

namespace kvferry::core {
namespace {

enum Use : uint8_t { kFree, kOneReader, kSeveralReaders, kWriter };

constexpr uint32_t kSlotsPerWord = 32;
/// The lower bit of each slot's two.
constexpr uint64_t kLowBits = 0x5555'5555'5555'5555;
constexpr int64_t kWordsPerPage = 512;
constexpr int64_t kMostTouchedWords = int64_t{2} << 20;

Use use_of(const uint64_t* words, int32_t slot) {
  return static_cast<Use>(words[slot / kSlotsPerWord] >> slot % kSlotsPerWord * 2 & 3U);
}

/// Some consecutive slots of one word.
struct Stretch {
  uint64_t& word;
  /// Both bits of each.
  uint64_t mask;
  /// Of the word.
  int32_t first_slot;
  int32_t count;

  /// The lower bits of those that have this use.
  uint64_t with(Use use) const {
    const uint64_t differs = word ^ (kLowBits * use);
    return ~(differs | differs >> 1) & mask & kLowBits;
  }
  int32_t slot_at(uint64_t bits) const { return first_slot + std::countr_zero(bits) / 2; }
  void change(uint64_t low_bit, Use from, Use to) const { word ^= low_bit * (from ^ to); }
};

/// Returns how many tokens came before the first stretch that `visit` refused.
template <typename Visit>
[[gnu::flatten]] int32_t walk(uint64_t* words, const Blocks& blocks, Visit visit) {
  constexpr size_t kLookAhead = 32;
  const std::span<const int32_t> starts = blocks.starts();
  const int32_t block_tokens = blocks.block_tokens();
  const int32_t size = blocks.size();
  const auto prefetch = [&](size_t index) {
    const int32_t ahead = starts[std::min(index + kLookAhead, starts.size() - 1)];
    __builtin_prefetch(words + static_cast<uint32_t>(std::max(ahead, 0)) / kSlotsPerWord, 1);
  };
  int32_t position = 0;
  // The same as below, at half the cost.
  for (; block_tokens == 1 && position < size; ++position) {
    prefetch(position);
    const int32_t slot = starts[position];
    const uint32_t place = static_cast<uint32_t>(slot) % kSlotsPerWord;
    if (slot >= 0 &&
        !visit(Stretch{words[static_cast<uint32_t>(slot) / kSlotsPerWord], uint64_t{3} << 2 * place,
                       static_cast<int32_t>(slot - place), 1}))
      return position;
  }
  int32_t skipped = blocks.offset();
  for (size_t index = 0; position < size; ++index, skipped = 0) {
    prefetch(index);
    const int32_t end = position + std::min(block_tokens - skipped, size - position);
    if (starts[index] < 0) position = end;
    for (uint32_t slot = starts[index] + skipped; position < end;) {
      const uint32_t place = slot % kSlotsPerWord;
      const auto count = std::min<uint32_t>(end - position, kSlotsPerWord - place);
      const uint64_t mask = ~uint64_t{0} >> (64 - 2 * count) << 2 * place;
      if (!visit(Stretch{words[slot / kSlotsPerWord], mask, static_cast<int32_t>(slot - place),
                         static_cast<int32_t>(count)})) {
        return position;
      }
      slot += count;
      position += static_cast<int32_t>(count);
    }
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
      uses_(allocate_zeroed<uint64_t>(num_slots / kSlotsPerWord + 1), &std::free),
      readers_(allocate_zeroed<int32_t>(num_slots), &std::free) {
  // Page faults would otherwise be most of a scheduler's first calls.
  volatile uint64_t* const uses = uses_.get();
  const int64_t touched = std::min(num_slots / kSlotsPerWord, kMostTouchedWords);
  for (int64_t word = 0; word < touched; word += kWordsPerPage) uses[word] = 0;
}

void Ledger::claim(const Blocks& slots, Access access) {
  const std::lock_guard lock(mutex_);
  const uint64_t first_use = kLowBits * (access == Access::kWrite ? kWriter : kOneReader);
  int64_t newly_claimed = 0;
  int32_t refused = 0;
  const int32_t taken = walk(uses_.get(), slots, [&](const Stretch& stretch) {
    if ((stretch.word & stretch.mask) == 0) [[likely]] {
      stretch.word |= first_use & stretch.mask;
      newly_claimed += stretch.count;
      return true;
    }
    const uint64_t free = stretch.with(kFree);
    const uint64_t in_use = stretch.mask & kLowBits & ~free;
    if (const uint64_t barred = access == Access::kWrite ? in_use : stretch.with(kWriter)) {
      refused = stretch.slot_at(barred);
      return false;
    }
    const uint64_t single = stretch.with(kOneReader);
    for (uint64_t bits = in_use; bits != 0; bits &= bits - 1) {
      int32_t& readers = readers_.get()[stretch.slot_at(bits)];
      readers = (bits & -bits & single) != 0 ? 2 : readers + 1;
    }
    stretch.change(single, kOneReader, kSeveralReaders);
    stretch.change(free, kFree, kOneReader);
    newly_claimed += std::popcount(free);
    return true;
  });
  claimed_ += newly_claimed;
  if (taken == slots.size()) return;

  release_locked(slots.slice({0, taken}));
  const Use use = use_of(uses_.get(), refused);
  const char* const cause = use == kFree     ? " is repeated"
                            : use == kWriter ? " is being written by a pending transfer"
                                             : " is being read by a pending transfer";
  throw std::invalid_argument("slot " + std::to_string(refused) + cause);
}

void Ledger::release(const Blocks& slots) {
  const std::lock_guard lock(mutex_);
  release_locked(slots);
}

void Ledger::release_locked(const Blocks& slots) {
  int64_t freed = 0;
  walk(uses_.get(), slots, [&](const Stretch& stretch) {
    const uint64_t shared = stretch.with(kSeveralReaders);
    stretch.word &= ~stretch.mask | shared * 3;
    freed += stretch.count;
    for (uint64_t bits = shared; bits != 0; bits &= bits - 1, --freed) {
      if (--readers_.get()[stretch.slot_at(bits)] == 1)
        stretch.change(bits & -bits, kSeveralReaders, kOneReader);
    }
    return true;
  });
  claimed_ -= freed;
}

void Ledger::forget() {
  if (!mutex_.try_lock() || claimed_ > 0)
    std::fill_n(uses_.get(), num_slots_ / kSlotsPerWord + 1, 0);
  claimed_ = 0;
  std::construct_at(&mutex_);  // a thread that the child lacks may have held it
}

std::optional<Access> Ledger::conflict(Range slots, Access access) const {
  const std::lock_guard lock(mutex_);
  for (int32_t slot = slots.begin; slot < slots.end; ++slot) {
    const Use use = use_of(uses_.get(), slot);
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
