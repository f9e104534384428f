// Overlaps within a pool and between pools, against a count of every byte.

#include "core/cache/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "core/cache/pool.h"
#include "core/expectations.h"
#include "support/random.h"

namespace kvferry::test {
namespace {

/// Never touched: only addresses count.
std::byte* address(int64_t offset) {
  static std::array<std::byte, 1 << 16> memory;
  return memory.data() + memory.size() / 2 + offset;
}

Part draw_part(Random& random, const std::string& name) {
  const auto stride = [&] { return random.pick({0, 1, 2, 3, 4, 6, 8, 12, 24, 48, 96, -4, -24}); };
  Part part{name, "bfloat16",           random.between(1, 3), random.between(1, 2),
            0,    random.between(1, 3), random.between(1, 3)};
  part.planes[0] = {address(random.between(0, 60)), stride(), stride(), stride()};
  return part;
}

/// The bytes of each slot, once for each head that has them.
std::vector<std::vector<const void*>> bytes_by_slot(const Part& part) {
  std::vector<std::vector<const void*>> bytes(part.num_pages * part.page_size);
  const Plane& plane = part.planes.at(0);
  for (int64_t slot = 0; slot < std::ssize(bytes); ++slot) {
    for (int64_t at = 0; at < part.heads * part.head_bytes; ++at) {
      bytes[slot].push_back(static_cast<std::byte*>(plane.base) +
                            slot / part.page_size * plane.page_stride +
                            slot % part.page_size * plane.token_stride +
                            at / part.head_bytes * plane.head_stride + at % part.head_bytes);
    }
  }
  return bytes;
}

TEST(Overlap, IsFoundExactlyWhereAByteIsHeldTwice) {
  Random random(1);
  std::map<bool, int> verdicts;
  for (int round = 0; round < 20'000; ++round) {
    const CacheLayout layout{.parts = {draw_part(random, "k"), draw_part(random, "v")}};
    const auto [k, v] = std::pair(bytes_by_slot(layout.parts[0]), bytes_by_slot(layout.parts[1]));
    if (k == v) continue;
    std::set<const void*> seen;
    bool twice = false;
    for (const auto& part : {k, v}) {
      for (const auto& slot : part) {
        for (const void* const byte : slot) twice |= !seen.insert(byte).second;
      }
    }
    ASSERT_EQ(core::find_overlap(layout).has_value(), twice) << "round " << round;
    ++verdicts[twice];
  }
  EXPECT_GT(std::min(verdicts[false], verdicts[true]), 1000);
}

TEST(Overlap, EverySlotThatSharesAByteWithAnotherPoolsIsMappedToIt) {
  Random random(2);
  int shared = 0;
  for (int round = 0; round < 20'000; ++round) {
    const Part from = draw_part(random, "k");
    Part to = random.percent(50) ? from : draw_part(random, "k");
    to.planes[0].base = address(random.between(0, 60));
    const auto maps = core::map_slots({.parts = {from}}, {.parts = {to}});
    const auto [own, theirs] = std::pair(bytes_by_slot(from), bytes_by_slot(to));
    for (int32_t slot = 0; slot < std::ssize(own); ++slot) {
      for (int32_t other = 0; other < std::ssize(theirs); ++other) {
        if (std::ranges::find_first_of(own[slot], theirs[other]) == own[slot].end()) continue;
        ++shared;
        ASSERT_EQ(maps.size(), 1);
        const core::Range mapped = maps[0]({slot, slot + 1}, std::ssize(theirs));
        ASSERT_TRUE(mapped.begin <= other && other < mapped.end) << "round " << round;
      }
    }
  }
  EXPECT_GT(shared, 5000);
}

/// Pages of 4 tokens with 2 heads of 8 bytes, the heads outermost in a page.
KvCache paged(int64_t first_page) {
  return KvCache(
      {.parts = {{"k", "bfloat16", 8, 2, 0, 4, 8, {{0, {address(64 * first_page), 64, 8, 32}}}}}});
}

std::string refusal(const KvCache& cache, const std::vector<int32_t>& slots, core::Access access) {
  return refusal_of([&] {
    core::Pool::of(cache).claim(slots, access);
    core::Pool::of(cache).release(slots);
  });
}

TEST(Overlap, CachesOverOnePoolKeepOutOfEachOthersSlotsAndNoOthers) {
  using enum core::Access;
  const KvCache first = paged(0);
  const KvCache shifted = paged(1);
  const KvCache states({.parts = {{"ssm", "float32", 48, 1, 0, 1, 8, {{0, {address(0), 64}}}}}});
  core::Pool::of(first).claim(std::vector{5}, kWrite);
  core::Pool::of(first).claim(std::vector{9}, kRead);

  EXPECT_TRUE(says(refusal(shifted, {0, 1}, kRead), "slot 1 is being written"));
  EXPECT_TRUE(says(refusal(shifted, {5}, kWrite), "being read"));
  EXPECT_TRUE(says(refusal(states, {1}, kWrite), "being written"));
  EXPECT_EQ(refusal(shifted, {5}, kRead), "(not refused)");
  EXPECT_EQ(refusal(shifted, {0, 2, 3, 4, 6}, kWrite), "(not refused)");
  EXPECT_EQ(refusal(states, {0, 3}, kWrite), "(not refused)");
  EXPECT_EQ(shifted.claimed_slots() + states.claimed_slots(), 0);
}

}  // namespace
}  // namespace kvferry::test
