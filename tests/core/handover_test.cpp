// What a hand-over does when nothing breaks.

#include <gtest/gtest.h>

#include <algorithm>

#include "core/cluster.h"
#include "core/expectations.h"

namespace kvferry::test {
namespace {

class Handover : public testing::Test {
 protected:
  void TearDown() override {
    EXPECT_EQ(receiver.pool.first_difference(), "");
    EXPECT_TRUE(sender.idle());
    EXPECT_TRUE(receiver.idle());
  }

  /// 16 tokens of it fill one chunk.
  const Model model = Model::gqa(2, 2, 32);
  Cluster cluster;
  Member& sender = cluster.sender(model);
  Member& receiver = cluster.receiver(model);
};

TEST_F(Handover, EitherSideMayComeFirst) {
  sender.send("a", 40);
  receiver.receive("b", 50);
  receiver.receive("a", 40);
  sender.send("b", 50);
  for (const char* const request : {"a", "b"}) {
    EXPECT_EQ(sender.state(request), "done");
    EXPECT_EQ(receiver.state(request), "done");
  }
  EXPECT_EQ(receiver.transfer("a").end->report.path, "staged");
}

TEST_F(Handover, ChunksMayArriveInAnyOrder) {
  sender.send("widens the window", 64);
  receiver.receive("widens the window", 64);
  std::vector<int> order = numbers(0, 4);
  do {
    const std::string request = testing::PrintToString(order);
    cluster.hold = [](const Step& step) { return step.kind == Step::Kind::kWire; };
    sender.send(request, 64);
    receiver.receive(request, 64);
    const std::vector<Step> chunks = std::exchange(cluster.held, {});
    ASSERT_EQ(chunks.size(), 4);
    for (const int chunk : order) {
      EXPECT_EQ(receiver.state(request), "pending");
      cluster.run(chunks[chunk]);
    }
    EXPECT_EQ(receiver.state(request), "done");
    EXPECT_EQ(receiver.pool.first_difference(), "");
    sender.pool.release(sender.transfer(request).slots);
    receiver.pool.release(receiver.transfer(request).slots);
  } while (std::next_permutation(order.begin(), order.end()));
}

TEST_F(Handover, ManyRequestsOverFewSlotsNeverCrossMatch) {
  cluster.hold = [](const Step& step) { return step.is<core::Pair>(); };
  for (int index = 0; index < 64; ++index) {
    sender.send(std::to_string(index), 16);
    receiver.receive(std::to_string(63 - index), 16);
  }
  cluster.hold = [](const Step& step) { return step.kind == Step::Kind::kWire; };
  for (const Step& pair : std::exchange(cluster.held, {})) cluster.run(pair);
  EXPECT_EQ(receiver.node().buffers_in_use(), 2);
  cluster.release();
  for (int index = 0; index < 64; ++index) EXPECT_EQ(receiver.state(std::to_string(index)), "done");
}

TEST_F(Handover, AShortTransferWaitsForAFewChunksOfALongOne) {
  cluster.hold = [](const Step& step) { return step.kind == Step::Kind::kWire; };
  sender.send("long", 1000);
  receiver.receive("long", 1000);
  sender.send("short", 8);
  receiver.receive("short", 8);
  size_t chunks = 0;
  while (receiver.state("short") == "pending") cluster.run(cluster.held.at(chunks++));
  EXPECT_LE(chunks, 6);
  cluster.held.erase(cluster.held.begin(), cluster.held.begin() + static_cast<int>(chunks));
  cluster.release();
  EXPECT_EQ(receiver.state("long"), "done");
}

TEST_F(Handover, AShortTransferWaitsForOneChunkOfEachOfMany) {
  constexpr int kMany = 16;
  cluster.hold = [](const Step& step) { return step.kind == Step::Kind::kWire; };
  for (int index = 0; index < kMany; ++index) {
    sender.send(std::to_string(index), 48);
    receiver.receive(std::to_string(index), 48);
  }
  sender.send("short", 1);
  receiver.receive("short", 1);
  size_t chunks = 0;
  while (receiver.state("short") == "pending") cluster.run(Step(cluster.held.at(chunks++)));
  EXPECT_LE(chunks, kMany + 5);
  cluster.held.erase(cluster.held.begin(), cluster.held.begin() + static_cast<int>(chunks));
  cluster.release();
}

TEST_F(Handover, TransfersThatBeginTogetherEndApart) {
  cluster.hold = [](const Step& step) { return step.kind == Step::Kind::kWire; };
  for (const char* const request : {"first", "second"}) {
    sender.send(request, 400);
    receiver.receive(request, 400);
  }
  std::vector<size_t> ends;
  for (size_t chunks = 0; ends.size() < 2;) {
    cluster.run(Step(cluster.held.at(chunks++)));
    const size_t done = (receiver.state("first") == "done") + (receiver.state("second") == "done");
    if (done > ends.size()) ends.push_back(chunks);
  }
  EXPECT_GE(ends[1] - ends[0], 4);
  cluster.held.clear();
}

TEST_F(Handover, LayersArriveAsTheyArePushed) {
  const SlotLists slots = sender.pool.allocate(20);
  sender.open({"r", kTimeout});
  receiver.receive("r", 20);
  sender.push("r", slots, {.layers = {{1}}});
  sender.push("r", slots, {.first_token = 7, .layers = {{0}}});
  EXPECT_EQ(receiver.transfer("r").arrived_layers, std::vector{1});
  sender.push("r", slots, {.end_token = 7, .layers = {{0}}});
  EXPECT_EQ(receiver.transfer("r").arrived_layers, (std::vector{1, 0}));
  EXPECT_EQ(sender.state("r"), "done");
}

TEST_F(Handover, SkippedTokensNeedNotBePushed) {
  sender.open({"r", kTimeout});
  EXPECT_FALSE(sender.transfer("r").skip_tokens);
  SlotLists wanted = receiver.pool.allocate(20);
  std::fill_n(wanted["kv"].begin(), 13, -1);
  receiver.reserve("r", wanted);
  EXPECT_EQ(sender.transfer("r").skip_tokens.value().at("kv"), 13);
  sender.push("r", sender.pool.allocate(20), {.first_token = 13});
  EXPECT_EQ(receiver.state("r"), "done");
}

TEST_F(Handover, WantingNothingReleasesTheSender) {
  sender.open({"r", kTimeout, {20}});
  receiver.reserve("r", {{"kv", std::vector(20, -1)}});
  EXPECT_EQ(sender.state("r"), "done");
  EXPECT_EQ(receiver.state("r"), "done");
  EXPECT_EQ(receiver.transfer("r").arrived_layers, (std::vector{0, 1}));
  EXPECT_EQ(receiver.transfer("r").end->report.path, "");
}

TEST_F(Handover, ALatePayloadHoldsTheEndBack) {
  sender.open({.request = "r", .timeout = kTimeout, .payload_later = true});
  receiver.receive("r", 20);
  sender.push("r", sender.pool.allocate(20), {});
  EXPECT_EQ(receiver.state("r"), "pending");
  const std::string payload(kMaxPayloadBytes, '\0');
  sender.finish("r", payload);
  EXPECT_TRUE(*receiver.transfer("r").end.value().payload == payload);
}

TEST_F(Handover, AnExtensionKeepsAnOfferAliveWhileTheReceiverWaitsForSlots) {
  receiver.extend("early", 2 * kTimeout);
  sender.send("early", 8);
  sender.send("late", 8);
  sender.send("neither", 8);
  receiver.extend("late", 2 * kTimeout);
  cluster.advance(2 * kTimeout - 1s);
  receiver.receive("early", 8);
  receiver.receive("late", 8);
  EXPECT_EQ(sender.state("early"), "done");
  EXPECT_EQ(sender.state("late"), "done");
  EXPECT_EQ(sender.state("neither"), "timeout");
}

TEST_F(Handover, ASecondInstanceIsRefusedWithoutDisturbingTheFirst) {
  Member& rival = cluster.receiver(model, {.instance = "rival"});
  receiver.receive("r", 8);
  rival.receive("r", 8);
  EXPECT_EQ(rival.state("r"), "duplicate");
  EXPECT_TRUE(says(rival.error("r"), "already reserved by decode"));
  rival.cancel("r");
  sender.send("r", 8);
  EXPECT_EQ(receiver.state("r"), "done");
  EXPECT_EQ(rival.pool.first_difference(), "");
}

TEST(Ranks, AReceiverIsDoneOnlyWhenEveryStageHasArrived) {
  const Model model = Model::gqa(15, 2, 32);
  Cluster cluster;
  Member& receiver = cluster.receiver(model);
  receiver.receive("r", 8);
  Member& second = cluster.sender(model, {.rank = {0, 1, 7, 15}});
  second.send("r", 8);
  EXPECT_EQ(second.state("r"), "done");
  EXPECT_EQ(receiver.state("r"), "pending");
  EXPECT_EQ(receiver.transfer("r").arrived_layers, numbers(7, 15));
  cluster.sender(model, {.rank = {0, 1, 0, 7}}).send("r", 8);
  EXPECT_EQ(receiver.state("r"), "done");
  EXPECT_EQ(receiver.pool.first_difference(), "");
}

TEST(Ranks, AnUnneededReplicaIsDoneAtOnceEvenIfItComesLate) {
  const Model model = Model::mla(2);
  Cluster cluster;
  Member& receiver = cluster.receiver(model);
  receiver.receive("r", 8);
  cluster.sender(model, {.rank = {0, 2}}).send("r", 8);
  EXPECT_EQ(receiver.state("r"), "done");
  Member& replica = cluster.sender(model, {.rank = {1, 2}});
  replica.open({"r", kTimeout});
  EXPECT_EQ(replica.state("r"), "done");
}

TEST(Ranks, ThePayloadIsThatOfTheLastStagesLowestRank) {
  const Model model = Model::gqa(2, 2, 32);
  Cluster cluster;
  Member& receiver = cluster.receiver(model);
  receiver.reserve("r", {{"kv", {}}});
  for (const Rank& rank : ranks_of(2, {1, 1})) {
    const std::string name = std::to_string(rank.first_layer) + "/" + std::to_string(rank.tp_rank);
    cluster.sender(model, {rank}).open({"r", kTimeout, {}, core::make_payload(name)});
  }
  EXPECT_EQ(*receiver.transfer("r").end.value().payload, "1/0");
}

}  // namespace
}  // namespace kvferry::test
