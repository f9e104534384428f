#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace kvferry::metrics {

/// Of durations, from a small hand-over's to a deadline's.
struct Histogram {
  static constexpr std::array kBoundsS{0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005,
                                       0.01,   0.025,   0.05,   0.1,   0.25,   0.5,
                                       1.0,    2.5,     5.0,    10.0,  30.0};

  /// Each counts what lies above the bound before it, and the last what lies above all.
  std::array<int64_t, kBoundsS.size() + 1> counts{};
  double sum_s = 0;

  void add(double seconds) {
    ++counts[std::ranges::lower_bound(kBoundsS, seconds) - kBoundsS.begin()];
    sum_s += seconds;
  }
};

}  // namespace kvferry::metrics
