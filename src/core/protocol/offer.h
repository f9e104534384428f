#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "core/cache/blocks.h"

namespace kvferry::core {

/// Some tokens of some layers of one group, and the slots in which they lie.
struct Push {
  int32_t group = 0;
  RangeSet layers;
  int32_t first_token = 0;
  Blocks slots;

  Range tokens() const { return {first_token, first_token + slots.size()}; }
};

/// What a caller has pushed of one group so far, kept to refuse a bad push at the call.
class Offer {
 public:
  /// The slots of the tokens that no earlier push named, which the ledger has yet to claim. Throws
  /// std::invalid_argument if the push repeats an earlier one or moves a token to another slot.
  std::vector<Blocks> new_slots(const Push& push) const;
  void add(const Push& push);

  const SlotTable& slots() const { return slots_; }

 private:
  SlotTable slots_;
  std::map<int32_t, RangeSet> pushed_;  // by layer
};

}  // namespace kvferry::core
