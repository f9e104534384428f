#include "core/cache/ranges.h"

#include <algorithm>
#include <utility>

namespace kvferry::core {

bool all_present(std::span<const int32_t> slots) {
  // No exit from the loop, so that it vectorises.
  int32_t bits = 0;
  for (const int32_t slot : slots) bits |= slot;
  return bits >= 0;
}

const Range* RangeSet::first_ending_after(int32_t number) const {
  if (bounds().end <= number) return end();
  return std::partition_point(begin(), end(), [&](Range range) { return range.end <= number; });
}

void RangeSet::add(Range range) {
  if (range.empty()) return;
  const Range* const first = first_ending_after(range.begin - 1);
  const Range* const stop = end();
  const Range* last = first;
  for (; last != stop && last->begin <= range.end; ++last) {
    range = {std::min(range.begin, last->begin), std::max(range.end, last->end)};
    count_ -= last->size();
  }
  count_ += range.size();
  if (first == begin() && last == stop) {
    only_ = range;
    several_.clear();
    return;
  }
  const ptrdiff_t kept = first - begin();
  const ptrdiff_t merged = last - first;
  if (several_.empty()) several_.push_back(std::exchange(only_, {}));
  const auto place = several_.begin() + kept;
  several_.insert(several_.erase(place, place + merged), range);
}

Range RangeSet::bounds() const {
  return several_.empty() ? only_ : Range{several_.front().begin, several_.back().end};
}

bool RangeSet::contains(Range range) const {
  if (range.empty()) return true;
  const Range* const it = first_ending_after(range.begin);
  return it != end() && it->begin <= range.begin && it->end >= range.end;
}

bool RangeSet::intersects(Range range) const {
  const Range* const it = first_ending_after(range.begin);
  return !range.empty() && it != end() && it->begin < range.end;
}

RangeSet RangeSet::within(Range window) const {
  RangeSet result;
  for (const Range* it = first_ending_after(window.begin); it != end() && it->begin < window.end;
       ++it) {
    result.add({std::max(it->begin, window.begin), std::min(it->end, window.end)});
  }
  return result;
}

RangeSet RangeSet::without(const RangeSet& other) const {
  RangeSet result;
  for (Range rest : *this) {
    const Range* cut = other.first_ending_after(rest.begin);
    for (; cut != other.end() && cut->begin < rest.end; ++cut) {
      result.add({rest.begin, cut->begin});
      rest.begin = cut->end;
    }
    result.add(rest);
  }
  return result;
}

std::string RangeSet::to_string() const {
  constexpr int kShown = 4;
  std::string text;
  int shown = 0;
  for (const Range range : *this) {
    if (shown > 0) text += ", ";
    if (shown++ == kShown) return text + "...";
    text += std::to_string(range.begin);
    if (range.size() > 1) text.append("-").append(std::to_string(range.end - 1));
  }
  return text;
}

}  // namespace kvferry::core
