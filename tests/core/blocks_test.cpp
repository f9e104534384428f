// Sets of tokens and block tables, against plain lists.

#include "core/cache/blocks.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "core/cache/pool.h"
#include "core/expectations.h"
#include "support/random.h"
#include "support/test_pool.h"

namespace kvferry::test {
namespace {

std::vector<int> list_of(const core::TokenSet& set) {
  std::vector<int> tokens;
  set.for_each([&](int32_t token) { tokens.push_back(token); });
  EXPECT_EQ(set.count(), std::ssize(tokens));
  EXPECT_EQ(set.bounds(),
            tokens.empty() ? core::Range() : core::Range(tokens.front(), tokens.back() + 1));
  EXPECT_EQ(set.words().empty(), set.count() == set.bounds().size());
  return tokens;
}

TEST(TokenSet, BehavesAsASortedList) {
  Random random(1);
  const auto draw = [&] {
    core::RangeSet ranges;
    for (int count = random.pick({0, 1, 1, 2, 30}); count > 0; --count) {
      const int begin = random.between(0, 260);
      ranges.add({begin, begin + random.pick({1, 1, 3, 64, 130})});
    }
    return core::TokenSet(ranges);
  };
  for (int round = 0; round < 3000 && !HasFailure(); ++round) {
    const core::TokenSet a = draw();
    const core::TokenSet b = draw();
    std::vector<int> both;
    std::vector<int> either;
    std::vector<int> only;
    std::ranges::set_intersection(list_of(a), list_of(b), std::back_inserter(both));
    std::ranges::set_union(list_of(a), list_of(b), std::back_inserter(either));
    std::ranges::set_difference(list_of(a), list_of(b), std::back_inserter(only));
    EXPECT_EQ(list_of(a & b), both);
    EXPECT_EQ(list_of(a | b), either);
    EXPECT_EQ(list_of(a.without(b)), only);

    const int from = random.between(0, 300);
    const int count = random.between(0, 100);
    std::vector<int> first = list_of(a);
    std::erase_if(first, [&](int token) { return token < from; });
    first.resize(std::min<size_t>(first.size(), count));
    EXPECT_EQ(list_of(a.first(count, from)), first);
  }
}

TEST(Blocks, PagesAndListsGiveTheSameSlotsAndClaims) {
  Random random(1);
  for (int round = 0; round < 1000 && !HasFailure(); ++round) {
    const int page_size = random.pick({1, 3, 16, 48});
    const TestPool memory(Model::mla(1, 2), {}, {.page_size = page_size, .num_pages = 12});
    core::Pool& pool = core::Pool::of(memory.cache());
    std::vector<int> ids = numbers(-2, 12);
    random.shuffle(ids);
    const int first = random.between(0, 2 * page_size);
    const int count = random.between(0, 10 * page_size);
    const int skip = random.between(0, random.pick({0, count}));
    std::vector<int32_t> slots;
    for (int token = first; token < first + count; ++token)
      slots.push_back(
          ids[token / page_size] < 0 ? -1 : ids[token / page_size] * page_size + token % page_size);
    const std::vector wanted(slots.begin() + skip, slots.end());
    std::vector<int32_t> pages;
    std::vector<int> present;
    for (int token = skip; token < count; ++token) {
      if (slots[token] < 0) continue;
      present.push_back(token);
      if (pages.empty() || pages.back() != slots[token] / page_size)
        pages.push_back(slots[token] / page_size);
    }

    const core::Blocks paged = pool.checked(Pages(ids, count, first), skip);
    for (const core::Blocks& blocks : {paged, pool.checked(slots, skip)}) {
      EXPECT_EQ(blocks.expanded(), wanted);
      EXPECT_EQ(blocks.pages(page_size), pages);
      EXPECT_EQ(list_of(blocks.present(skip)), present);
      EXPECT_LE(blocks.starts().size(), wanted.size() / page_size + 2);
      pool.claim(blocks, core::Access::kRead);
    }
    EXPECT_EQ(pool.claimed(), std::ssize(present));
    pool.release(wanted);
    EXPECT_EQ(refusal_of([&] {
                pool.claim(paged, core::Access::kWrite);
              }).ends_with("read by a pending transfer"),
              !present.empty());
    pool.release(paged);
    EXPECT_EQ(pool.claimed(), 0);
  }
}

TEST(Blocks, PagesThatDoNotFitAreRefused) {
  const TestPool memory(Model::mla(1), {}, {.page_size = 4, .num_pages = 3});
  core::Pool& pool = core::Pool::of(memory.cache());
  const auto refusal = [&](const std::vector<int64_t>& ids, int64_t tokens) {
    return refusal_of([&] { pool.claim(pool.checked(Pages(ids, tokens)), core::Access::kWrite); });
  };
  EXPECT_EQ(refusal({0, 3}, 5), "page 3 is out of range: the cache has 3 pages");
  EXPECT_EQ(refusal({0, 1}, 9), "2 pages of 4 do not hold 9 tokens from token 0");
  EXPECT_EQ(refusal({1, 2, 1}, 9), "slot 4 is repeated");
  EXPECT_TRUE(says(refusal({int64_t{1} << 32}, 1), "page 4294967296"));
  EXPECT_TRUE(says(refusal({0}, -1), "negative"));
  EXPECT_EQ(pool.claimed(), 0);
}

TEST(Blocks, ASendersWordIsCheckedToItsLastSlot) {
  EXPECT_TRUE(core::Blocks({0, 8}, 4, 1, 5).all_below(10));
  EXPECT_FALSE(core::Blocks({0, 8}, 4, 1, 6).all_below(10));
  EXPECT_FALSE(core::Blocks({8, 0}, 4, 1, 5).all_below(10));
  EXPECT_FALSE(core::Blocks({-1, 0}, 4, 0, 5).all_below(10));
  EXPECT_FALSE(core::Blocks({0, -1}, 4, 0, 5).all_below(10));
}

}  // namespace
}  // namespace kvferry::test
