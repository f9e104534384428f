#include "core/protocol/offer.h"

#include <algorithm>

#include "base/require.h"

namespace kvferry::core {

std::vector<int32_t> Offer::new_slots(const Push& push) const {
  const Range tokens = push.tokens();
  for (const auto& [layer, pushed] : pushed_) {
    KVFERRY_REQUIRE(!push.layers.contains({layer, layer + 1}) || !pushed.intersects(tokens),
                    "tokens {} of layer {} were pushed before", pushed.within(tokens).to_string(),
                    layer);
  }

  const auto given = [&](int32_t token) { return push.slots.begin() + (token - tokens.begin); };
  for (const Range known : named_.within(tokens)) {
    const auto odd =
        std::mismatch(given(known.begin), given(known.end), slots_.begin() + known.begin);
    KVFERRY_REQUIRE(odd.first == given(known.end),
                    "token {} is pushed with slot {}, but other layers had it in slot {}",
                    odd.second - slots_.begin(), *odd.first, *odd.second);
  }

  std::vector<int32_t> slots;
  for (const Range fresh : RangeSet(tokens).without(named_)) {
    slots.insert(slots.end(), given(fresh.begin), given(fresh.end));
  }
  return slots;
}

void Offer::add(const Push& push) {
  const Range tokens = push.tokens();
  if (tokens.empty()) return;
  if (std::ssize(slots_) < tokens.end) slots_.resize(tokens.end, -1);
  std::copy(push.slots.begin(), push.slots.end(), slots_.begin() + tokens.begin);
  named_.add(tokens);
  for (const Range layers : push.layers) {
    for (int32_t layer = layers.begin; layer < layers.end; ++layer) pushed_[layer].add(tokens);
  }
}

}  // namespace kvferry::core
