#include "core/cache/ranges.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>

#include "base/text.h"
#include "core/cache/token_set.h"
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
  }
}

TEST(Text, LongListsAreCutShort) {
  EXPECT_EQ(format_runs(std::vector{9, 3, 4, 4, 5, 20, 21, 30}, 2), "3-5, 9 and 3 more");
  EXPECT_EQ(core::TokenSet(0, {0b101010101}).to_string(), "0, 2, 4, 6, ...");
}

TEST(Text, OnlyHarmlessCharactersPassAsTheyAre) {
  EXPECT_EQ(printable("请求 é 🙂"), "请求 é 🙂");
  const std::string escaped = printable("a\n\xc0\x80\xed\xa0\x80\xe2\x80\xa8\xe4");
  EXPECT_EQ(escaped, R"(a\x0a\xc0\x80\xed\xa0\x80\xe2\x80\xa8\xe4)");
  EXPECT_EQ(printable(escaped), escaped);
}

}  // namespace
}  // namespace kvferry::test
