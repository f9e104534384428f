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

std::vector<int32_t> pages_under(std::span<const int32_t> slots, uint32_t page_size) {
  if (page_size == 1 && all_present(slots)) return {slots.begin(), slots.end()};
  std::vector<int32_t> pages;
  pages.reserve(slots.size() / page_size + 1);
  uint32_t page_start = 0;
  const auto is_in_page = [&](int32_t slot) {
    return static_cast<uint32_t>(slot) - page_start < page_size;
  };
  const auto note = [&](int32_t slot) {
    if (slot < 0 || (!pages.empty() && is_in_page(slot))) return;
    const uint32_t page = static_cast<uint32_t>(slot) / page_size;
    page_start = page * page_size;
    pages.push_back(static_cast<int32_t>(page));
  };
  // Most stretches of this length lie in one page, and counting them vectorises.
  constexpr size_t kStretch = 16;
  for (; slots.size() >= kStretch; slots = slots.subspan(kStretch)) {
    const auto stretch = slots.first<kStretch>();
    note(stretch.front());
    uint32_t inside = 0;
    for (const int32_t slot : stretch) inside += is_in_page(slot) ? 1 : 0;
    if (inside < kStretch) std::ranges::for_each(stretch, note);
  }
  std::ranges::for_each(slots, note);
  return pages;
}

RangeSet RangeSet::of_present(std::span<const int32_t> slots, int32_t first) {
  if (all_present(slots)) return RangeSet({first, first + static_cast<int32_t>(slots.size())});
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

RangeSet RangeSet::first(int32_t count, int32_t from) const {
  RangeSet result;
  for (const Range* it = first_ending_after(from); it != end() && result.count() < count; ++it) {
    const int32_t start = std::max(it->begin, from);
    result.add({start, start + std::min(it->end - start, count - result.count())});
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
