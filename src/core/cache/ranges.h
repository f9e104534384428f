#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace kvferry::core {

/// The numbers from `begin` up to, but not including, `end`.
struct Range {
  int32_t begin = 0;
  int32_t end = 0;

  int32_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  friend bool operator==(Range, Range) = default;
};

/// Whether no slot is negative.
bool all_present(std::span<const int32_t> slots);

/// A set of layers, pieces or tokens, kept as ascending ranges that neither touch nor are empty.
class RangeSet {
 public:
  RangeSet() = default;
  explicit RangeSet(Range range) { add(range); }

  void add(Range range);

  bool empty() const { return count_ == 0; }
  /// How many numbers it holds.
  int32_t count() const { return count_; }
  /// From its least number to its greatest.
  Range bounds() const;
  bool contains(Range range) const;
  bool intersects(Range range) const;

  RangeSet within(Range window) const;
  RangeSet without(const RangeSet& other) const;

  /// For messages: "0-15, 32", with inclusive ends, cut short after a few ranges.
  std::string to_string() const;

  const Range* begin() const { return several_.empty() ? &only_ : several_.data(); }
  const Range* end() const {
    return several_.empty() ? &only_ + (empty() ? 0 : 1) : several_.data() + several_.size();
  }
  friend bool operator==(const RangeSet&, const RangeSet&) = default;

 private:
  const Range* first_ending_after(int32_t number) const;

  // At most one of these is in use. A transfer has a set for every layer, nearly always of one
  // range, which then takes no allocation.
  Range only_;
  std::vector<Range> several_;
  int32_t count_ = 0;
};

}  // namespace kvferry::core
