#include "core/cache/ranges.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>

#include "base/text.h"
#include "support/random.h"

namespace kvferry::test {
namespace {

uint64_t bits_of(core::Range range) {
  return range.empty() ? 0 : ((uint64_t{1} << range.size()) - 1) << range.begin;
}

uint64_t bits_of(const core::RangeSet& set) {
  uint64_t bits = 0;
  int32_t last_end = -1;
  for (const core::Range range : set) {
    EXPECT_TRUE(range.begin > last_end && !range.empty());
    last_end = range.end;
    bits |= bits_of(range);
  }
  EXPECT_EQ(set.count(), std::popcount(bits));
  return bits;
}

TEST(PagesUnder, NamesAPageOnceForEachStretchOfSlots) {
  Random random(1);
  for (int round = 0; round < 2000; ++round) {
    const int page_size = random.pick({1, 3, 16, 64});
    std::vector<int32_t> slots;
    for (int run = random.between(0, 6); run > 0; --run) {
      const int first = random.between(0, 3) * page_size + random.pick({0, 0, 1});
      const bool absent = random.percent(20);
      const int count = random.pick({1, 15, 16, 32, 70});
      for (int token = 0; token < count; ++token) slots.push_back(absent ? -1 : first + token);
    }
    if (!slots.empty() && random.percent(30)) {
      slots[random.between(0, static_cast<int>(slots.size()) - 1)] = 1000;
    }

    std::vector<int32_t> expected;
    for (const int32_t slot : slots) {
      if (slot >= 0) expected.push_back(slot / page_size);
    }
    // Pages of one slot are listed as they stand.
    if (page_size > 1 || !core::all_present(slots)) {
      expected.erase(std::unique(expected.begin(), expected.end()), expected.end());
    }
    ASSERT_EQ(core::pages_under(slots, page_size), expected) << "round " << round;
  }
}

TEST(RangeSet, BehavesAsASetOfBits) {
  Random random(1);
  const auto draw_range = [&] {
    const int begin = random.between(0, 50);
    return core::Range{begin, begin + random.between(0, 10)};
  };
  for (int round = 0; round < 5000 && !HasFailure(); ++round) {
    core::RangeSet a;
    core::RangeSet b;
    uint64_t added = 0;
    for (int count = random.between(0, 8); count > 0; --count) {
      const core::Range range = draw_range();
      a.add(range);
      added |= bits_of(range);
      b.add(draw_range());
    }
    const core::Range window = draw_range();
    EXPECT_EQ(bits_of(a), added);
    EXPECT_EQ(bits_of(a.without(b)), added & ~bits_of(b));
    EXPECT_EQ(bits_of(a.within(window)), added & bits_of(window));
    EXPECT_EQ(a.contains(window), (bits_of(window) & ~added) == 0);
    EXPECT_EQ(a.intersects(window), (bits_of(window) & added) != 0);

    const uint64_t tail = added >> window.begin << window.begin;
    uint64_t rest = tail;
    for (int count = window.size(); count > 0; --count) rest &= rest - 1;
    EXPECT_EQ(bits_of(a.first(window.size(), window.begin)), tail ^ rest);
  }
}

TEST(RangeSet, FindsThePresentSlots) {
  EXPECT_EQ(core::RangeSet::of_present(std::vector{-1, 0, 5, -1, -1, 2}, 10).to_string(),
            "11-12, 15");
  EXPECT_TRUE(core::RangeSet::of_present(std::vector{-1, -1}).empty());
}

TEST(Text, LongListsAreCutShort) {
  EXPECT_EQ(format_runs(std::vector{9, 3, 4, 4, 5, 20, 21, 30}, 2), "3-5, 9 and 3 more");
  EXPECT_EQ(core::RangeSet::of_present(std::vector{0, -1, 0, -1, 0, -1, 0, -1, 0}).to_string(),
            "0, 2, 4, 6, ...");
}

TEST(Text, OnlyHarmlessCharactersPassAsTheyAre) {
  EXPECT_EQ(printable("请求 é 🙂"), "请求 é 🙂");
  const std::string escaped = printable("a\n\xc0\x80\xed\xa0\x80\xe2\x80\xa8\xe4");
  EXPECT_EQ(escaped, R"(a\x0a\xc0\x80\xed\xa0\x80\xe2\x80\xa8\xe4)");
  EXPECT_EQ(printable(escaped), escaped);
}

}  // namespace
}  // namespace kvferry::test
