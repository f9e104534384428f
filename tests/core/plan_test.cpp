#include "core/cache/plan.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "core/cluster.h"
#include "support/cases.h"
#include "support/shards.h"

namespace kvferry::test {
namespace {

/// Hands a case over, with the ranks of both sides arriving in any order, and checks every pool.
void hand_over(const Case& drawn, Random& random) {
  Cluster cluster;
  Place place{.chunk_bytes = random.pick({4096, 4096, 32768}),
              .buffers = random.pick({1, 4}),
              .direct = random.percent(25)};
  std::vector<Member*> senders;
  std::vector<Member*> receivers;
  std::vector<std::function<void()>> arrivals;
  for (const Rank& rank : drawn.prefill.ranks) {
    std::tie(place.rank, place.memory) = std::tie(rank, drawn.prefill.memory);
    Member& sender = *senders.emplace_back(&cluster.sender(drawn.model, place));
    arrivals.emplace_back([&] {
      const SlotLists slots = drawn.offered(sender.pool.allocate(drawn.num_tokens(sender.pool)));
      sender.open({"r", kTimeout});
      for (const Portion& portion : drawn.pushes) sender.push("r", slots, portion);
    });
  }
  for (const Rank& rank : drawn.decode.ranks) {
    std::tie(place.rank, place.memory) = std::tie(rank, drawn.decode.memory);
    Member& receiver = *receivers.emplace_back(&cluster.receiver(drawn.model, place));
    arrivals.emplace_back([&] {
      receiver.reserve("r", drawn.wanted(receiver.pool.allocate(drawn.num_tokens(receiver.pool))));
    });
  }
  random.shuffle(arrivals);
  for (const auto& arrive : arrivals) arrive();

  int64_t wanted_bytes = 0;
  for (const Member* const receiver : receivers) {
    ASSERT_EQ(receiver->state("r"), "done") << receiver->error("r");
    ASSERT_EQ(receiver->pool.first_difference(), "");
    const int64_t bytes = receiver->pool.bytes_in(receiver->transfer("r").slots);
    ASSERT_EQ(receiver->transfer("r").end->report.payload_bytes, bytes);
    ASSERT_TRUE(receiver->idle());
    wanted_bytes += bytes;
  }
  int64_t sent_bytes = 0;
  for (const Member* const sender : senders) {
    ASSERT_EQ(sender->state("r"), "done") << sender->error("r");
    ASSERT_EQ(sender->pool.first_difference(), "");
    ASSERT_TRUE(sender->idle());
    sent_bytes += sender->transfer("r").end->report.payload_bytes;
  }
  ASSERT_EQ(sent_bytes, wanted_bytes);
}

void hand_over_whole(const Model& model, const std::vector<Rank>& from, const std::vector<Rank>& to,
                     int tokens = 20, Memory source = {.num_pages = 4},
                     Memory destination = {.num_pages = 4}) {
  const Case whole{model,
                   {from, source},
                   {to, destination},
                   {{"kv", {std::vector(tokens, Fate::kWanted)}}},
                   {{"kv"}}};
  SCOPED_TRACE(to_string(whole));
  Random random(from.size() * 100 + to.size());
  hand_over(whole, random);
}

TEST(Plan, EachWantedByteCrossesOncePerReceivingRankInAnyCase) {
  for (uint64_t seed = 1; seed <= 3000 && !HasFailure(); ++seed) {
    Random random(seed);
    const Case drawn = draw_case(random, {.layers = 6, .tokens = 40});
    SCOPED_TRACE("seed " + std::to_string(seed) + ": " + to_string(drawn));
    hand_over(drawn, random);
  }
}

TEST(Plan, HeadsFollowTheirGlobalNumberBetweenAnyTwoSizes) {
  for (const int heads : {1, 2, 4, 8, 12}) {
    for (const int from : {1, 2, 3, 4, 8, 16}) {
      for (const int to : {1, 2, 3, 4, 8, 16}) {
        hand_over_whole(Model::gqa(2, heads, 32), ranks_of(from, {2}), ranks_of(to, {2}));
      }
    }
  }
}

TEST(Plan, UnevenStagesKeepTheirLayers) {
  hand_over_whole(Model::gqa(15, 2, 32), ranks_of(1, {7, 8}), ranks_of(1, {15}));
  hand_over_whole(Model::mla(61), ranks_of(2, {16, 15, 15, 15}), ranks_of(2, {31, 30}));
}

TEST(Plan, EveryMemoryOrderReachesEveryOther) {
  Model model = Model::gqa(2, 16, 384);
  model.groups[0].parts[1].head_bytes = 256;
  for (const Order from : kEveryOrder) {
    for (const Order to : kEveryOrder) {
      hand_over_whole(model, ranks_of(2, {2}), ranks_of(4, {2}), 20, {from, 16, 3}, {to, 16, 3, 8});
    }
  }
}

TEST(Plan, RanksShareAHeadWhenThereAreTooFew) {
  std::vector<int> held;
  held.reserve(4);
  for (int rank = 0; rank < 4; ++rank) held.push_back(core::heads_of(rank, 4, 2).begin);
  EXPECT_EQ(held, (std::vector{0, 0, 1, 1}));
}

TEST(Plan, ReceiversAreSpreadEvenlyOverReplicas) {
  const Model model = Model::mla(1);
  for (const int from : {1, 2, 3, 4, 8}) {
    for (const int to : {1, 2, 5, 8, 16}) {
      for (const Rank& sender : ranks_of(from, {1})) {
        const core::Shard source = shard_of(model, sender, core::Role::kSender, "p");
        int readers = 0;
        for (const Rank& receiver : ranks_of(to, {1})) {
          readers += core::share_data(source, shard_of(model, receiver, core::Role::kReceiver, "d"))
                         ? 1
                         : 0;
        }
        EXPECT_GE(readers, to / from);
        EXPECT_LE(readers, (to + from - 1) / from);
        EXPECT_EQ(core::is_needed(source, to), readers > 0);
      }
    }
  }
}

TEST(Plan, NoChunkHasMoreTokensOrPiecesThanOneLaunchTakes) {
  for (const auto& [layers, tokens] : {std::pair(1, 40'000), std::pair(1500, 1)}) {
    Cluster cluster;
    const Model model = Model::gqa(layers, 1, 2);
    const Place place{
        .memory = {.num_pages = tokens / 16 + 1}, .chunk_bytes = 1 << 20, .buffers = 2};
    cluster.sender(model, place).send("r", tokens);
    Member& receiver = cluster.receiver(model, place);
    receiver.receive("r", tokens);
    EXPECT_EQ(receiver.state("r"), "done");
    EXPECT_EQ(receiver.pool.first_difference(), "");
  }
}

TEST(Plan, ARowWiderThanAChunkIsSplitBetweenHeads) {
  hand_over_whole(Model::gqa(1, 24, 3000), ranks_of(1, {1}), ranks_of(2, {1}), 3);
}

}  // namespace
}  // namespace kvferry::test
