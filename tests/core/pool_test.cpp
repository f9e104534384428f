// What is refused at the call: layouts, slots and pushes. And how staging is shared.

#include "core/cache/pool.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "base/limits.h"
#include "core/cache/shard.h"
#include "core/expectations.h"
#include "core/protocol/offer.h"
#include "core/protocol/staging.h"
#include "support/random.h"
#include "support/test_pool.h"

namespace kvferry::test {
namespace {

using core::Access;

std::string claim_refusal(core::Ledger& ledger, const std::vector<int32_t>& slots, Access access) {
  return refusal_of([&] { ledger.claim(slots, access); });
}

TEST(Ledger, ManyMayReadASlotOrOneWriteIt) {
  core::Ledger ledger(8);
  ledger.claim(std::vector{1, 2, 2, -1}, Access::kRead);
  ledger.claim(std::vector{2, 3}, Access::kRead);
  ledger.claim(std::vector{-1, 4, -1}, Access::kWrite);
  EXPECT_EQ(ledger.claimed(), 4);
  EXPECT_EQ(claim_refusal(ledger, {0, 1, 4}, Access::kRead),
            "slot 4 is being written by a pending transfer");
  EXPECT_EQ(claim_refusal(ledger, {0, 4}, Access::kWrite),
            "slot 4 is being written by a pending transfer");
  EXPECT_EQ(claim_refusal(ledger, {5, 6, 5}, Access::kWrite), "slot 5 is repeated");
  EXPECT_EQ(ledger.claimed(), 4);

  ledger.release(std::vector{1, 2, 2, -1});
  EXPECT_EQ(claim_refusal(ledger, {1, 2}, Access::kWrite),
            "slot 2 is being read by a pending transfer");
  ledger.release(std::vector{2, 3});
  ledger.release(std::vector{4});
  EXPECT_EQ(ledger.claimed(), 0);
  ledger.claim(numbers(0, 8), Access::kWrite);
}

TEST(Ledger, AgreesWithACountForEachSlot) {
  constexpr int kSlots = 43;
  constexpr int kWritten = -1;
  core::Ledger ledger(kSlots);
  std::vector<int> users(kSlots);
  std::vector<std::vector<int32_t>> held;
  Random random(1);
  for (int step = 0; step < 5000; ++step) {
    if (!held.empty() && random.percent(55)) {
      const auto one = held.begin() + random.between(0, static_cast<int>(held.size()) - 1);
      ledger.release(*one);
      for (const int32_t slot : *one) {
        if (slot >= 0) users[slot] = std::max(users[slot] - 1, 0);
      }
      held.erase(one);
    } else {
      const bool writes = random.percent(30);
      std::vector<int32_t> slots(random.between(1, 14));
      const bool consecutive = random.percent(70);
      int next = random.between(0, kSlots - 1);
      std::vector<int> after = users;
      bool allowed = true;
      for (int32_t& slot : slots) {
        slot = consecutive ? next++ % kSlots : random.between(0, kSlots - 1);
        if (random.percent(5)) slot = -1;
        if (slot < 0) continue;
        allowed &= writes ? after[slot] == 0 : after[slot] != kWritten;
        after[slot] = writes ? kWritten : after[slot] + 1;
      }
      const Access access = writes ? Access::kWrite : Access::kRead;
      ASSERT_EQ(claim_refusal(ledger, slots, access) == "(not refused)", allowed);
      if (!allowed) continue;
      users = after;
      held.push_back(slots);
    }
    ASSERT_EQ(ledger.claimed(), kSlots - std::ranges::count(users, 0));
  }
}

TEST(Ledger, NegativeSlotsAreNoPage) {
  core::Ledger ledger(8);
  ledger.claim(numbers(-8, 2), Access::kWrite);
  EXPECT_EQ(ledger.claimed(), 2);
}

TEST(Ledger, ThreadsNeverWriteASlotTogether) {
  core::Ledger ledger(2);
  int64_t guarded = 0;
  std::atomic<int64_t> granted = 0;
  const auto compete = [&](const std::vector<int32_t>& slots) {
    for (int round = 0; round < 5000; ++round) {
      if (claim_refusal(ledger, slots, Access::kWrite) != "(not refused)") continue;
      ++guarded;
      granted.fetch_add(1, std::memory_order_relaxed);
      ledger.release(slots);
    }
  };
  std::thread other(compete, std::vector{1, 0});
  compete({0, 1});
  other.join();
  EXPECT_EQ(guarded, granted);
  EXPECT_EQ(ledger.claimed(), 0);
}

TEST(Pool, SlotsAreCheckedBeforeTheyAreNarrowed) {
  const TestPool memory(Model::mla(1), {}, {.page_size = 4, .num_pages = 2});
  const core::Pool& pool = core::Pool::of(memory.cache());
  EXPECT_EQ(pool.checked(std::vector<int64_t>{99, 7, INT64_MIN, 0}, 1).expanded(),
            (std::vector{7, -1, 0}));
  EXPECT_EQ(refusal_of([&] {
              pool.checked(std::vector{0, 8});
            }),
            "slot 8 is out of range: the cache has 8 slots");
  EXPECT_TRUE(
      says(refusal_of([&] { pool.checked(std::vector{int64_t{1} << 32}); }), "slot 4294967296"));
  EXPECT_TRUE(says(refusal_of([&] { pool.checked(std::vector<int32_t>(kMaxTokens + 1)); }),
                   "more than the limit"));
}

TEST(Pool, AnInconsistentLayoutIsRefusedByField) {
  using Layout = CacheLayout;
  const std::vector<std::pair<void (*)(Layout&), const char*>> cases{
      {[](Layout& l) { l.parts.clear(); }, "at least one layer"},
      {[](Layout& l) { l.tp_rank = 2; }, "tp_rank 2 is out of range"},
      {[](Layout& l) { l.tp_size = kMaxTpSize + 1; }, "tp_size 1025"},
      {[](Layout& l) { l.cp_rank = 1; }, "cp_rank 1 is out of range"},
      {[](Layout& l) {
         l.parts[0].scales = {1, 2, 3};
       },
       "has 3 scales"},
      {[](Layout& l) {
         l.parts[0].scales = {1, 0};
       },
       "a scale of 0"},
      {[](Layout& l) { l.total_layers = 1; }, "layer 1 is out of range"},
      {[](Layout& l) { l.format.resize(kMaxNameBytes + 1); }, "format is 1025 bytes long"},
      {[](Layout& l) { l.parts[1].name = "k"; }, "given twice"},
      {[](Layout& l) { l.parts[0].heads = 3; }, "rank 0 holds 2"},
      {[](Layout& l) { l.parts[0].head_bytes = 0; }, "heads of 0 bytes"},
      {[](Layout& l) { l.parts[0].page_size = 0; }, "has no slots"},
      {[](Layout& l) { l.parts[0].num_pages = INT64_MAX; }, "the limit is 2147483647 slots"},
      {[](Layout& l) { l.parts[0].planes[1].base = nullptr; }, "null address in layer 1"},
      {[](Layout& l) { l.parts[0].planes[-1] = l.parts[0].planes[0]; }, "layer -1"},
  };
  const TestPool pool(Model::gqa(2, 4, 16), {0, 2});
  for (const auto& one : cases) {
    Layout layout = pool.cache().layout();
    one.first(layout);
    EXPECT_TRUE(says(refusal_of([&] { return KvCache(layout); }), one.second));
  }
}

TEST(Pool, OneOfSeveralRanksNeedsAnInstanceName) {
  for (const Rank& rank : {Rank{0, 2}, Rank{0, 1, 0, 1}}) {
    const TestPool pool(Model::mla(2), rank);
    EXPECT_TRUE(says(
        refusal_of([&] { core::describe(pool.caches(), core::Role::kSender, {}, "model", ""); }),
        "instance is required"));
  }
}

TEST(Offer, ClaimsEachTokenOnceAndRefusesARepeat) {
  const auto layers = [](int32_t first, int32_t end) { return core::RangeSet({first, end}); };
  core::Offer offer;
  offer.add({0, layers(0, 2), 2, std::vector{12, 13}});
  const auto fresh = offer.new_slots({0, layers(2, 3), 0, std::vector{10, 11, 12, 13, -1}});
  ASSERT_EQ(fresh.size(), 2);
  EXPECT_EQ(fresh[0].expanded(), (std::vector{10, 11}));
  EXPECT_EQ(fresh[1].expanded(), std::vector{-1});
  EXPECT_EQ(refusal_of([&] {
              offer.new_slots({0, layers(1, 3), 3, std::vector{13, 14}});
            }),
            "tokens 3 of layer 1 were pushed before");
  EXPECT_TRUE(says(refusal_of([&] {
                     offer.new_slots({0, layers(2, 3), 2, std::vector{12, 7}});
                   }),
                   "token 3 is pushed with slot 7"));
  EXPECT_EQ(offer.slots().present().to_string(), "2-3");
}

TEST(Staging, EachChannelTakesAtMostHalfOfWhatIsLeft) {
  using core::Staging;
  core::StagingBuffers buffers({{24, 0, 0}}, core::Role::kSender);
  std::vector<int> taken(7);
  for (uint64_t link = 0; link < taken.size(); ++link) {
    EXPECT_FALSE(buffers.take_shortages()[Staging::kHost]);
    while (buffers.take({}, {core::LinkId{link}})) ++taken[link];
  }
  EXPECT_EQ(taken, (std::vector{8, 8, 4, 2, 1, 1, 0}));
  EXPECT_TRUE(buffers.take_shortages()[Staging::kHost]);
  EXPECT_FALSE(buffers.take({.staging = Staging::kGpu}, {}));
  buffers.give_back({Staging::kHost, 3}, {});
  EXPECT_EQ(buffers.take({}, {core::LinkId{9}}).value().index, 3);
}

}  // namespace
}  // namespace kvferry::test
