#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "core/types.h"
#include "metrics/page.h"

namespace kvferry::metrics {

/// Ends of transfers, by cause. Safe to use from any thread.
class OutcomeCounts {
 public:
  void count(const std::optional<core::Failure>& failure) {
    counts_.at(failure ? core::number(failure->code) : 0) += 1;
  }

  void write(Page& page, const std::string& prefix = "") const {
    page.family(prefix + "transfers_done_total",
                "Transfers that ended as done, counted on each rank.")
        .value(counts_[0]);
    page.family(prefix + "transfers_failed_total",
                "Transfers that ended otherwise, counted on each rank.");
    for (size_t code = 1; code < counts_.size(); ++code) {
      page.value("cause", to_string(static_cast<ErrorCode>(code)), counts_[code]);
    }
  }

 private:
  std::array<std::atomic<double>, core::number(ErrorCode::kCorrupt) + 1> counts_{};
};

}  // namespace kvferry::metrics
