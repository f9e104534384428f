// Standing offers.

#include <gtest/gtest.h>

#include <algorithm>

#include "core/cluster.h"
#include "core/expectations.h"

namespace kvferry::test {
namespace {

class Standing : public testing::Test {
 protected:
  Member& add(const std::string& name, const Rank& rank = {}) {
    Member& node = cluster.node(Model::gqa(4, 4, 64), {.rank = rank, .instance = name});
    node.publishes = node.fetches = true;
    return node;
  }

  Member& holder(const std::string& name, int tokens = 64, const Rank& rank = {}) {
    Member& node = add(name, rank);
    node.send("doc", tokens);
    return node;
  }

  Member& taker(const std::string& name, int tokens = 64) {
    Member& node = add(name);
    node.receive("doc", tokens);
    return node;
  }

  void hold_the_wire() {
    cluster.hold = [](const Step& step) { return step.kind == Step::Kind::kWire; };
  }

  std::set<const Member*> reading_from(const Member& source) const {
    std::set<const Member*> takers;
    for (const Step& step : cluster.held) {
      if (step.from == &source) takers.insert(step.to);
    }
    return takers;
  }

  Cluster cluster;
};

TEST_F(Standing, AnyNumberFetchItWholeOrInPartAndAgain) {
  Member& early = taker("early");
  const Member& source = holder("a");
  Member& part = taker("part", 10);
  part.receive("doc", 64);
  for (const Member* const one : {&early, &part}) {
    EXPECT_EQ(one->state("doc"), "done");
    EXPECT_EQ(one->pool.first_difference(), "");
  }
  EXPECT_EQ(source.state("doc"), "pending");
}

TEST_F(Standing, AFetchTakesAnOfferThatIsLongEnoughOrSaysThatNoneIs) {
  holder("short", 10);
  const Member& greedy = taker("greedy", 11);
  EXPECT_EQ(greedy.state("doc"), "mismatch");
  EXPECT_TRUE(says(greedy.error("doc"), "fetches 11 tokens, but short has published 10"));
  holder("long", 20);
  EXPECT_EQ(taker("later", 11).state("doc"), "done");
}

TEST_F(Standing, ATakersEndTouchesNobodyElse) {
  const Member& source = holder("a");
  hold_the_wire();
  Member& killed = taker("killed");
  Member& cancelled = taker("cancelled");
  const Member& last = taker("last");
  cluster.kill(killed);
  cancelled.cancel("doc");
  cluster.release();
  EXPECT_EQ(source.state("doc") + " " + last.state("doc"), "pending done");
}

TEST_F(Standing, AFetchMovesToAnotherHolderOfAnyShapeAndFailsWithTheLast) {
  Member& first = holder("a");
  hold_the_wire();
  const Member& moved = taker("moved");
  for (int chunk = 0; chunk < 11; ++chunk) cluster.run(Step(cluster.held.at(chunk)));
  ASSERT_EQ(moved.transfer("doc").arrived_layers, std::vector{0});
  Member& half = holder("b", 64, {0, 2});
  holder("b", 64, {1, 2});
  first.cancel("doc");
  cluster.release();
  EXPECT_EQ(moved.state("doc"), "done") << moved.error("doc");
  EXPECT_TRUE(std::ranges::is_permutation(moved.transfer("doc").arrived_layers, numbers(0, 4)));
  EXPECT_EQ(moved.pool.first_difference(), "");

  hold_the_wire();
  const Member& cut = taker("cut");
  half.cancel("doc");
  cluster.advance(kLease / 10);
  EXPECT_EQ(cut.state("doc"), "peer_lost");
  EXPECT_TRUE(says(cut.error("doc"), "b/tp0 has withdrawn its offer"));
}

TEST_F(Standing, NothingComesFromTheNextHolderWhileACopyFromTheLastRuns) {
  Member& first = holder("a");
  cluster.hold = [](const Step& step) { return step.kind == Step::Kind::kScatter; };
  const Member& moved = taker("moved");
  const size_t running = cluster.held.size();
  ASSERT_GT(running, 0);
  holder("b");
  first.cancel("doc");
  EXPECT_EQ(cluster.held.size(), running);
  cluster.release();
  EXPECT_EQ(moved.state("doc"), "done");
  EXPECT_EQ(moved.pool.first_difference(), "");
}

TEST_F(Standing, TakersQueueAndMoveToAHolderThatComes) {
  const Member& first = holder("a");
  hold_the_wire();
  const Member& x = taker("x");
  const Member& y = taker("y");
  const Member& z = taker("z");
  taker("last");
  EXPECT_EQ(reading_from(first), std::set{&x});
  EXPECT_EQ(reading_from(holder("b")), std::set{&y});
  cluster.advance(core::Patience().stall);
  EXPECT_EQ(reading_from(first), (std::set{&x, &z}));
  cluster.release();
  EXPECT_EQ(x.state("doc") + y.state("doc") + z.state("doc"), "donedonedone");
}

TEST_F(Standing, TheLastTwoTakersAreServedTogether) {
  const Member& source = holder("a");
  hold_the_wire();
  const Member& x = taker("x");
  const Member& y = taker("y");
  Member& z = taker("z");
  EXPECT_EQ(reading_from(source), std::set{&x});
  z.cancel("doc");
  EXPECT_EQ(reading_from(source), (std::set{&x, &y}));
}

TEST_F(Standing, ItOutlastsItsCoordinatorAndMayBePublishedAgain) {
  Member& source = holder("a");
  cluster.stop_coordinator();
  cluster.start_coordinator();
  EXPECT_EQ(taker("x").state("doc"), "done");
  source.cancel("doc");
  const Member& waiting = taker("y");
  EXPECT_EQ(waiting.state("doc"), "pending");
  source.send("doc", 64);
  EXPECT_EQ(waiting.state("doc"), "done");
}

}  // namespace
}  // namespace kvferry::test
