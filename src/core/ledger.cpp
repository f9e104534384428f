#include "core/ledger.h"

#include <algorithm>
#include <new>
#include <stdexcept>
#include <string>

namespace kvferry::core {
namespace {

constexpr int64_t kSlotsPerPage = 4096 / sizeof(int32_t);
constexpr int64_t kMostTouchedSlots = int64_t{1} << 22;
constexpr size_t kLookAhead = 48;

}  // namespace

Ledger::Ledger(int64_t num_slots)
    : users_(static_cast<int32_t*>(std::calloc(static_cast<size_t>(num_slots), sizeof(int32_t))),
             &std::free) {
  if (!users_) throw std::bad_alloc();
  // Page faults would otherwise be most of a scheduler's first calls.
  volatile int32_t* const users = users_.get();
  for (int64_t slot = 0; slot < std::min(num_slots, kMostTouchedSlots); slot += kSlotsPerPage)
    users[slot] = 0;
}

void Ledger::claim(std::span<const int32_t> slots, Access access) {
  const std::lock_guard lock(mutex_);
  int32_t* const users = users_.get();
  const bool writing = access == Access::kWrite;
  int64_t newly_claimed = 0;
  size_t taken = 0;
  for (; taken < slots.size(); ++taken) {
    if (taken + kLookAhead < slots.size()) {
      __builtin_prefetch(users + std::max(slots[taken + kLookAhead], 0), 1);
    }
    if (slots[taken] < 0) continue;
    int32_t& slot_users = users[slots[taken]];
    if (writing ? slot_users != 0 : slot_users == kWriter) break;
    newly_claimed += slot_users == 0 ? 1 : 0;
    slot_users = writing ? kWriter : slot_users + 1;
  }
  claimed_ += newly_claimed;
  if (taken == slots.size()) return;

  const int32_t slot = slots[taken];
  release_locked(slots.first(taken), access);
  const char* const cause = users[slot] == 0         ? " is repeated"
                            : users[slot] == kWriter ? " is being written by a pending transfer"
                                                     : " is being read by a pending transfer";
  throw std::invalid_argument("slot " + std::to_string(slot) + cause);
}

void Ledger::release(std::span<const int32_t> slots, Access access) {
  const std::lock_guard lock(mutex_);
  release_locked(slots, access);
}

void Ledger::release_locked(std::span<const int32_t> slots, Access access) {
  int32_t* const users = users_.get();
  int64_t freed = 0;
  for (const int32_t slot : slots) {
    if (slot < 0) continue;
    users[slot] = access == Access::kWrite ? 0 : users[slot] - 1;
    freed += users[slot] == 0 ? 1 : 0;
  }
  claimed_ -= freed;
}

int64_t Ledger::claimed() const {
  const std::lock_guard lock(mutex_);
  return claimed_;
}

}  // namespace kvferry::core
