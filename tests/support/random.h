#pragma once

#include <cstdint>
#include <initializer_list>
#include <utility>
#include <vector>

namespace kvferry::test {

/// SplitMix64's finaliser.
constexpr uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

/// Gives the same draws from a seed with every standard library, which <random> does not.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(mix(seed)) {}

  uint64_t next() { return mix(state_ += 0x9e3779b97f4a7c15); }
  /// Both ends are included.
  int between(int least, int most) {
    return least + static_cast<int>((next() >> 32) * static_cast<uint64_t>(most - least + 1) >> 32);
  }
  bool percent(int chance) { return chance > 0 && between(0, 99) < chance; }

  template <typename Item>
  Item pick(std::initializer_list<Item> items) {
    return items.begin()[between(0, static_cast<int>(items.size()) - 1)];
  }

  template <typename Item>
  void shuffle(std::vector<Item>& items) {
    for (int last = static_cast<int>(items.size()) - 1; last > 0; --last) {
      std::swap(items[last], items[between(0, last)]);
    }
  }

 private:
  uint64_t state_;
};

}  // namespace kvferry::test
