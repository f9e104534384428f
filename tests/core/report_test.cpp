// A report tells a late peer from a slow path, on both sides.

#include <gtest/gtest.h>

#include "core/cluster.h"

namespace kvferry::test {
namespace {

class Reports : public testing::Test {
 protected:
  /// Lets the chunks that are due take so long.
  void cross_in(core::Duration duration, const std::function<void()>& start) {
    cluster.hold = [](const Step& step) { return step.kind == Step::Kind::kScatter; };
    start();
    cluster.advance(duration);
    cluster.release();
  }

  static void expect_times(const Member& member, double waiting_s, double moving_s) {
    const Report& report = member.transfer("r").end.value().report;
    EXPECT_NEAR(report.waiting_seconds, waiting_s, 1e-9);
    EXPECT_NEAR(report.seconds - report.waiting_seconds, moving_s, 1e-9);
  }

  const Model model = Model::gqa(2, 2, 32);
  Cluster cluster;
  Member& sender = cluster.sender(model);
  Member& receiver = cluster.receiver(model);
};

TEST_F(Reports, ALateSenderIsWaitingAndASlowPathIsNot) {
  receiver.receive("r", 64);
  cluster.advance(700ms);
  cross_in(50ms, [&] { sender.send("r", 64); });
  expect_times(receiver, 0.7, 0.05);
  expect_times(sender, 0, 0.05);
  EXPECT_EQ(receiver.transfer("r").end->report.peer, "prefill");
  EXPECT_EQ(sender.transfer("r").end->report.peer, "decode");
}

TEST_F(Reports, ALateReceiverIsWaitingAlsoWhereItReadsThePoolItself) {
  Member& lender = cluster.sender(model, {.instance = "lender", .direct = true});
  Member& reader = cluster.receiver(model, {.instance = "reader", .direct = true});
  lender.send("r", 64);
  cluster.advance(700ms);
  cross_in(50ms, [&] { reader.receive("r", 64); });
  expect_times(lender, 0.7, 0.05);
  expect_times(reader, 0, 0.05);
}

TEST_F(Reports, ThePausesOfAStreamAreWaiting) {
  const SlotLists slots = sender.pool.allocate(64);
  receiver.receive("r", 64);
  sender.open({.request = "r", .timeout = kTimeout, .num_tokens = {64}});
  for (const int layer : {0, 1}) {
    cluster.advance(300ms);
    cross_in(20ms, [&] { sender.push("r", slots, {.layers = std::vector{layer}}); });
  }
  expect_times(receiver, 0.6, 0.04);
  expect_times(sender, 0.6, 0.04);
}

TEST_F(Reports, APushOfWhichNothingIsWantedLeavesTheSenderWaiting) {
  const SlotLists slots = sender.pool.allocate(64);
  SlotLists wanted = receiver.pool.allocate(64);
  std::fill_n(wanted.at("kv").begin() + 16, 32, -1);
  receiver.reserve("r", wanted);
  sender.open({.request = "r", .timeout = kTimeout, .num_tokens = {64}});
  sender.push("r", slots, {.first_token = 0, .end_token = 16});
  sender.push("r", slots, {.first_token = 16, .end_token = 48});
  cluster.advance(300ms);
  cross_in(20ms, [&] { sender.push("r", slots, {.first_token = 48, .end_token = 64}); });
  expect_times(sender, 0.3, 0.02);
}

TEST_F(Reports, AFirstPathThatDoesNotOpenIsNoLateSender) {
  receiver.deaf_to = {"staged"};
  receiver.receive("r", 64);
  cluster.advance(700ms);
  sender.send("r", 64);
  cluster.advance(500ms);
  receiver.cancel("r");
  expect_times(receiver, 0.7, 0.5);
}

TEST_F(Reports, ASenderThatWasNamedAndNeverCameIsThePeer) {
  receiver.sender_name = "absent";
  receiver.receive("r", 16);
  cluster.advance(kTimeout);
  expect_times(receiver, Seconds(kTimeout).count(), 0);
  EXPECT_EQ(receiver.transfer("r").end->report.peer, "absent");
}

}  // namespace
}  // namespace kvferry::test
