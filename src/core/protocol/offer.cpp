#include "core/protocol/offer.h"

#include "base/require.h"

namespace kvferry::core {

std::vector<Blocks> Offer::new_slots(const Push& push) const {
  const Range tokens = push.tokens();
  for (const auto& [layer, pushed] : pushed_) {
    KVFERRY_REQUIRE(!push.layers.contains({layer, layer + 1}) || !pushed.intersects(tokens),
                    "tokens {} of layer {} were pushed before", pushed.within(tokens).to_string(),
                    layer);
  }

  const auto given = [&](Range some) {
    return push.slots.slice({some.begin - tokens.begin, some.end - tokens.begin});
  };
  for (const Range known : slots_.named().within(tokens)) {
    const Blocks earlier = slots_.select(TokenSet(known));
    const int32_t odd = earlier.first_difference(given(known));
    KVFERRY_REQUIRE(odd == known.size(),
                    "token {} is pushed with slot {}, but other layers had it in slot {}",
                    known.begin + odd, given(known)[odd], earlier[odd]);
  }

  std::vector<Blocks> slots;
  for (const Range fresh : RangeSet(tokens).without(slots_.named())) slots.push_back(given(fresh));
  return slots;
}

void Offer::add(const Push& push) {
  const Range tokens = push.tokens();
  if (tokens.empty()) return;
  slots_.add(push.first_token, push.slots);
  for (const Range layers : push.layers) {
    for (int32_t layer = layers.begin; layer < layers.end; ++layer) pushed_[layer].add(tokens);
  }
}

}  // namespace kvferry::core
