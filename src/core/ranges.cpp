#include "core/ranges.h"

#include <algorithm>

namespace kvferry::core {

RangeSet RangeSet::of_present(std::span<const int32_t> slots, int32_t first) {
  const auto present = [](int32_t slot) { return slot >= 0; };
  const auto position = [&](auto it) { return first + static_cast<int32_t>(it - slots.begin()); };
  RangeSet set;
  for (auto end = slots.begin(); end != slots.end();) {
    const auto begin = std::find_if(end, slots.end(), present);
    end = std::find_if_not(begin, slots.end(), present);
    set.add({position(begin), position(end)});
  }
  return set;
}

std::vector<Range>::const_iterator RangeSet::first_ending_after(int32_t number) const {
  if (ranges_.empty() || ranges_.back().end <= number) return ranges_.end();
  return std::partition_point(ranges_.begin(), ranges_.end(),
                              [&](Range range) { return range.end <= number; });
}

void RangeSet::add(Range range) {
  if (range.empty()) return;
  const auto first = first_ending_after(range.begin - 1);
  auto last = first;
  for (; last != ranges_.end() && last->begin <= range.end; ++last) {
    range = {std::min(range.begin, last->begin), std::max(range.end, last->end)};
    count_ -= last->size();
  }
  count_ += range.size();
  ranges_.insert(ranges_.erase(first, last), range);
}

Range RangeSet::bounds() const {
  return empty() ? Range{} : Range{ranges_.front().begin, ranges_.back().end};
}

bool RangeSet::contains(Range range) const {
  if (range.empty()) return true;
  const auto it = first_ending_after(range.begin);
  return it != end() && it->begin <= range.begin && it->end >= range.end;
}

bool RangeSet::intersects(Range range) const {
  const auto it = first_ending_after(range.begin);
  return !range.empty() && it != end() && it->begin < range.end;
}

RangeSet RangeSet::within(Range window) const {
  RangeSet result;
  for (auto it = first_ending_after(window.begin); it != end() && it->begin < window.end; ++it) {
    result.add({std::max(it->begin, window.begin), std::min(it->end, window.end)});
  }
  return result;
}

RangeSet RangeSet::without(const RangeSet& other) const {
  RangeSet result;
  for (Range rest : ranges_) {
    auto cut = other.first_ending_after(rest.begin);
    for (; cut != other.end() && cut->begin < rest.end; ++cut) {
      result.add({rest.begin, cut->begin});
      rest.begin = cut->end;
    }
    result.add(rest);
  }
  return result;
}

RangeSet RangeSet::first(int32_t count, int32_t from) const {
  RangeSet result;
  for (auto it = first_ending_after(from); it != end() && result.count() < count; ++it) {
    const int32_t start = std::max(it->begin, from);
    result.add({start, start + std::min(it->end - start, count - result.count())});
  }
  return result;
}

std::string RangeSet::to_string() const {
  constexpr int kShown = 4;
  std::string text;
  int shown = 0;
  for (const Range range : ranges_) {
    if (shown > 0) text += ", ";
    if (shown++ == kShown) return text + "...";
    text += std::to_string(range.begin);
    if (range.size() > 1) text.append("-").append(std::to_string(range.end - 1));
  }
  return text;
}

}  // namespace kvferry::core
