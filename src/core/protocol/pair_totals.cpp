#include "core/protocol/pair_totals.h"

#include <algorithm>
#include <utility>

namespace kvferry::core {
namespace {

constexpr size_t kMaxErrorBytes = 256;

double in_seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace

PairTotals::Sums& PairTotals::Row::at(Time now) {
  last_step = step_of(now);
  Sums& sums = steps[static_cast<uint64_t>(last_step) % kSteps];
  if (sums.step != last_step) sums = {.step = last_step};
  return sums;
}

PairTotals::Row& PairTotals::row_of(Names pair, Time now) {
  if (const int64_t step = step_of(now); std::exchange(swept_step_, step) != step)
    std::erase_if(rows_, [&](const auto& row) { return row.second.last_step <= step - kSteps; });
  if (const auto known = rows_.find(pair); known != rows_.end()) return known->second;
  if (rows_.size() >= kMaxPairs) pair = {kOthers, kOthers};
  return rows_[{std::string(pair.sender), std::string(pair.receiver)}];
}

void PairTotals::add_report(Names pair, const Outcome& outcome, bool completes, Time now) {
  Sums& sums = row_of(pair, now).at(now);
  sums.done += completes ? 1 : 0;
  sums.reports += 1;
  sums.payload_bytes += static_cast<double>(outcome.payload_bytes);
  sums.waiting_s += in_seconds(outcome.waiting);
  sums.moving_s += in_seconds(outcome.moving);
}

void PairTotals::add_failure(Names pair, const Failure& failure, Time now) {
  Row& row = row_of(pair, now);
  if (failure.code == ErrorCode::kCancelled) {
    row.at(now).cancelled += 1;
  } else {
    row.at(now).failed += 1;
    row.last_error.assign(failure.message, 0, kMaxErrorBytes);
  }
}

std::vector<PairStatus> PairTotals::rows(Time now) const {
  // All rows together stay within 64 bits, whatever nodes have said.
  constexpr double kMostBytes = 0x1p62 / kMaxPairs;
  const int64_t first = step_of(window_start(now));
  std::vector<PairStatus> rows;
  for (const auto& [key, row] : rows_) {
    if (row.last_step < first) continue;
    PairStatus pair{key.sender, key.receiver};
    double bytes = 0;
    for (const Sums& sums : row.steps) {
      if (sums.step < first) continue;
      pair.done += sums.done;
      pair.failed += sums.failed;
      pair.cancelled += sums.cancelled;
      pair.reports += sums.reports;
      bytes += sums.payload_bytes;
      pair.waiting_s += sums.waiting_s;
      pair.moving_s += sums.moving_s;
    }
    pair.payload_bytes = static_cast<int64_t>(std::min(bytes, kMostBytes));
    if (pair.failed > 0) pair.last_error = row.last_error;
    rows.push_back(std::move(pair));
  }
  return rows;
}

}  // namespace kvferry::core
