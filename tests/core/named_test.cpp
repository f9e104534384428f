// A receiver that names its sender.

#include <gtest/gtest.h>

#include "core/cluster.h"
#include "core/expectations.h"

namespace kvferry::test {
namespace {

class Named : public testing::Test {
 protected:
  Named() { decode.sender_name = "prefill"; }

  void hand_over(const std::string& request) {
    decode.receive(request, 20);
    for (Member* const rank : prefill) rank->send(request, 20);
  }

  Cluster cluster;
  const Model model = Model::gqa(2, 4, 64);
  std::vector<Member*> prefill{&cluster.sender(model, {.rank = {0, 2}}),
                               &cluster.sender(model, {.rank = {1, 2}})};
  Member& decode = cluster.receiver(model);
};

TEST_F(Named, TwoThatHaveMetNeedNoCoordinatorWhicheverComesFirst) {
  hand_over("met");
  cluster.stop_coordinator();
  hand_over("reserved first");
  for (Member* const rank : prefill) rank->send("offered first", 20);
  decode.receive("offered first", 20);
  for (const char* const request : {"met", "reserved first", "offered first"}) {
    EXPECT_EQ(decode.state(request) + " " + prefill[1]->state(request), "done done") << request;
  }
  EXPECT_EQ(decode.pool.first_difference(), "");
}

TEST_F(Named, ItFailsAtOnceIfTheSenderDiesBeforeItsOffer) {
  decode.receive("r", 20);
  cluster.kill(*prefill[1]);
  EXPECT_EQ(decode.state("r"), "peer_lost");
  EXPECT_TRUE(decode.idle());
}

TEST_F(Named, AnotherInstancesOfferIsNotTaken) {
  Member& other = cluster.sender(model, {.instance = "other"});
  decode.receive("r", 20);
  other.send("r", 20);
  EXPECT_EQ(decode.state("r") + " " + other.state("r"), "duplicate pending");
  EXPECT_TRUE(says(decode.error("r"), "offered by other"));
  EXPECT_EQ(decode.pool.first_difference(), "");
}

TEST_F(Named, ACancelTakesAnEarlyBindBack) {
  hand_over("met");
  cluster.stop_coordinator();
  decode.receive("r", 20);
  decode.cancel("r");
  prefill[0]->send("r", 20);
  decode.receive("r", 20);
  prefill[1]->send("r", 20);
  EXPECT_EQ(decode.state("r"), "done");
}

TEST_F(Named, ATimeoutTellsOfASenderThatWasFoundButNeverAnswered) {
  cluster.hold = [](const Step& step) { return step.is<core::Hello>(); };
  decode.reserve("r", decode.pool.allocate(20), kLease / 2);
  cluster.advance(kLease / 2);
  EXPECT_TRUE(says(decode.error("r"), "did not answer"));
}

TEST_F(Named, ATimeoutNamesWhoDidNotCome) {
  decode.receive("silent", 20);
  decode.sender_name = "prefil";
  decode.receive("misspelt", 20);
  cluster.advance(kTimeout);
  EXPECT_TRUE(says(decode.error("silent"), "never offered this request id"));
  EXPECT_TRUE(says(decode.error("misspelt"), "no sender named \"prefil\""));
}

}  // namespace
}  // namespace kvferry::test
