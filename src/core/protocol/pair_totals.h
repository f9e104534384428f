#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/protocol/messages.h"

namespace kvferry::core {

/// What has ended between each two instances in about the last minute. Its memory is bounded: pairs
/// past the limit share one row.
class PairTotals {
 public:
  static constexpr size_t kMaxPairs = 16384;
  static constexpr std::string_view kOthers = "(others)";
  static constexpr std::chrono::seconds kStep{10};
  static constexpr int64_t kSteps = 6;

  struct Names {
    std::string_view sender;
    std::string_view receiver;

    friend auto operator<=>(const Names&, const Names&) = default;
  };

  /// One receiving rank's part. `completes` counts a request as done.
  void add_report(Names pair, const Outcome& outcome, bool completes, Time now);
  void add_failure(Names pair, const Failure& failure, Time now);

  /// In no order. They cover the time since `window_start`.
  std::vector<PairStatus> rows(Time now) const;
  static Time window_start(Time now) { return Time(kStep * (step_of(now) - kSteps + 1)); }

 private:
  struct Sums {
    int64_t step = INT64_MIN;
    int64_t done = 0;
    int64_t failed = 0;
    int64_t cancelled = 0;
    int64_t reports = 0;
    double payload_bytes = 0;
    double waiting_s = 0;
    double moving_s = 0;
  };

  struct Row {
    std::array<Sums, kSteps> steps;
    int64_t last_step = 0;
    std::string last_error;

    Sums& at(Time now);
  };

  struct Key {
    std::string sender;
    std::string receiver;

    operator Names() const { return {sender, receiver}; }  // NOLINT(google-explicit-constructor)
  };

  struct Order {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
    bool operator()(Names a, Names b) const { return a < b; }
  };

  static int64_t step_of(Time time) { return time.time_since_epoch() / kStep; }
  Row& row_of(Names pair, Time now);

  std::map<Key, Row, Order> rows_;
  int64_t swept_step_ = 0;
};

}  // namespace kvferry::core
