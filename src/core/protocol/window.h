#pragma once

#include <algorithm>
#include <cstdint>

#include "core/types.h"

namespace kvferry::core {

/// How much a receiver has under way from one sender: enough to fill the path, but no queue in
/// which a short transfer would wait. It grows while chunks take little longer than the quickest
/// did.
class Window {
 public:
  /// What `on_arrived` needs to know of a chunk.
  struct Stamp {
    Time granted;
    /// As a share of the most that a chunk holds.
    double size = 0;
    bool alone = false;
  };

  /// A transfer with no more to go than this share of a chunk never waits.
  static constexpr double kShort = 0.125;

  /// A long path starts wide. Its streams take some round trips to speed up, which is no queue.
  explicit Window(Duration round_trip = {})
      : allowance_(kQueueTime + 8 * round_trip),
        width_(std::min<int>(kLeastWidth + round_trip / std::chrono::milliseconds(1), kMostWidth)) {
  }

  bool is_open() const { return under_way_ < width_ - 0.5; }

  Stamp on_granted(Time now, double size) {
    under_way_ += size;
    return {now, size, ++chunks_ == 1};
  }

  void on_arrived(Time now, const Stamp& chunk, bool whole) {
    under_way_ = --chunks_ == 0 ? 0 : under_way_ - chunk.size;
    if (!whole || chunk.size <= kShort) return;
    const Duration time = now - chunk.granted;
    // One that met no queue tells whether the path itself has become slower.
    if (chunk.size >= 0.5 && (chunk.alone || time < quickest_)) quickest_ = time;
    const bool queued = time - quickest_ > std::max(allowance_, quickest_ / 4);
    width_ = std::clamp(width_ + (queued ? -1 : 1), kLeastWidth, kMostWidth);
  }

 private:
  static constexpr std::chrono::milliseconds kQueueTime{10};
  /// In chunks. With two, one is gathered while the other crosses.
  static constexpr int kLeastWidth = 2;
  static constexpr int kMostWidth = 32;

  Duration allowance_;
  int width_;
  int chunks_ = 0;
  double under_way_ = 0;
  Duration quickest_ = std::chrono::hours(1);
};

}  // namespace kvferry::core
