#include "sim/pages.h"

namespace kvferry::sim {

int32_t Pages::take(core::ClaimId owner) {
  if (free_.empty()) {
    slots_.emplace_back();
    release(static_cast<int32_t>(slots_.size()) - 1);
  }
  const int32_t slot = free_.back();
  free_.pop_back();
  slots_[slot].owner = owner;
  return slot;
}

void Pages::release(int32_t slot) {
  slots_.at(slot).owner = {};
  overwrite(slot, kForeign);
  free_.push_back(slot);
}

}  // namespace kvferry::sim
