// What a hand-over does when something breaks at a chosen moment. tests/sim chooses at random.

#include <gtest/gtest.h>

#include "core/cluster.h"
#include "core/expectations.h"

namespace kvferry::test {
namespace {

/// 16 tokens of it fill one chunk.
Model small_model() { return Model::gqa(2, 2, 32); }

auto holding(Step::Kind kind) {
  return [kind](const Step& step) { return step.kind == kind; };
}

/// One sender and one receiver.
struct Couple {
  explicit Couple(const Place& from = {}, const Place& to = {})
      : sender(cluster.sender(small_model(), from)),
        receiver(cluster.receiver(small_model(), to)) {}

  void start(const std::string& request, int tokens = 64) {
    sender.send(request, tokens);
    receiver.receive(request, tokens);
  }

  /// Holds the step with that number alone, not counting heartbeats.
  void hold_step(int number, bool messages_only) {
    cluster.hold = [=](const Step& step) mutable {
      const bool counts = !step.is<core::Heartbeat>() && !step.is<core::Open>() &&
                          (!messages_only || step.kind == Step::Kind::kMessage);
      return counts && number-- == 0;
    };
  }

  /// Both have ended, hold nothing, and have written nowhere else.
  void expect_clean(const std::string& request) {
    EXPECT_TRUE(sender.idle());
    EXPECT_TRUE(receiver.idle());
    if (receiver.state(request) != "done")
      receiver.pool.expect_anything(receiver.transfer(request).slots);
    EXPECT_EQ(receiver.pool.first_difference(), "");
  }

  Cluster cluster;
  Member& sender;
  Member& receiver;
};

// ---- Cancels ----

TEST(Cancel, LeavesReusedPagesAloneWhereverItsChunksAre) {
  for (const Step::Kind kind : {Step::Kind::kGather, Step::Kind::kWire}) {
    Couple two;
    two.cluster.hold = holding(kind);
    two.start("r");
    two.receiver.cancel("r");
    ASSERT_EQ(two.receiver.state("r"), "cancelled");
    two.receiver.pool.fill("next", two.receiver.transfer("r").slots);
    two.cluster.release();
    EXPECT_EQ(two.receiver.pool.first_difference(), "");
    EXPECT_EQ(two.sender.state("r"), "cancelled");
    two.expect_clean("r");
  }
}

TEST(Cancel, WaitsForItsOwnCopiesAndNothingElse) {
  Couple two;
  two.cluster.hold = holding(Step::Kind::kScatter);
  two.start("r");
  Cluster::freeze(two.sender);
  two.receiver.cancel("r");
  EXPECT_EQ(two.receiver.state("r"), "pending");
  two.cluster.release();
  EXPECT_EQ(two.receiver.state("r"), "cancelled");
  EXPECT_TRUE(two.receiver.idle());
}

TEST(Cancel, OnTheSenderMeansThatALateReadIsNeverDone) {
  const Place direct{.direct = true};
  Couple two(direct, direct);
  two.cluster.hold = holding(Step::Kind::kScatter);
  two.start("r");
  two.cluster.hold = [](const Step& step) {
    return step.is<core::Abort>() || step.is<core::Fail>();
  };
  const std::vector<Step> reads = std::exchange(two.cluster.held, {});
  two.sender.cancel("r");
  two.sender.pool.fill("next", two.sender.transfer("r").slots);
  for (const Step& read : reads) two.cluster.run(read);
  EXPECT_EQ(two.receiver.state("r"), "pending");
  EXPECT_TRUE(two.receiver.transfer("r").arrived_layers.empty());
  two.cluster.release();
  EXPECT_EQ(two.receiver.state("r"), "cancelled");
}

TEST(Cancel, ReachesRanksThatComeLater) {
  Couple two;
  two.receiver.cancel("r");
  two.sender.send("r", 8);
  EXPECT_EQ(two.sender.error("r"), "cancelled by decode");
}

TEST(Cancel, ReachesTheRestAfterSomeRanksAreDone) {
  Cluster cluster;
  cluster.sender(small_model(), {.rank = {0, 2}}).send("r", 8);
  cluster.receiver(small_model(), {.rank = {0, 2}}).receive("r", 8);
  cluster.receiver(small_model(), {.rank = {1, 2}}).cancel("r");
  Member& late = cluster.sender(small_model(), {.rank = {1, 2}});
  late.send("r", 8);
  EXPECT_EQ(late.state("r"), "cancelled");
}

TEST(Cancel, AnIdIsRefusedAfterwardsAndItsOldMessagesMatchNothing) {
  Couple two;
  std::vector<Step> old;
  two.cluster.hold = [&](const Step& step) {
    if (step.kind == Step::Kind::kMessage) old.push_back(step);
    return step.is<core::Confirm>();
  };
  two.start("r");
  two.receiver.cancel("r");
  two.receiver.pool.wipe(two.receiver.transfer("r").slots);
  two.receiver.receive("r", 64);
  EXPECT_EQ(two.receiver.state("r"), "duplicate");
  EXPECT_TRUE(says(two.receiver.error("r"), "a retry needs a new id"));

  two.cluster.hold = holding(Step::Kind::kGather);
  two.start("r2");
  for (const Step& step : old) two.cluster.run(step);
  EXPECT_EQ(two.receiver.state("r2"), "pending");
  two.cluster.release();
  EXPECT_EQ(two.receiver.state("r2"), "done");
  two.expect_clean("r2");
}

// ---- Messages ----

TEST(AnyOneMessage, MayBeRepeatedOrDelayedWithoutHarm) {
  for (const bool repeated : {false, true}) {
    for (int number = 0;; ++number) {
      SCOPED_TRACE(number);
      Couple two;
      two.hold_step(number, true);
      two.start("r");
      if (two.cluster.held.empty()) {
        EXPECT_GT(number, 20);
        break;
      }
      if (repeated) two.cluster.run(two.cluster.held[0]);
      two.cluster.release();
      EXPECT_EQ(two.sender.state("r"), "done");
      EXPECT_EQ(two.receiver.state("r"), "done");
      two.expect_clean("r");
    }
  }
}

TEST(AnyOneMessage, MayBeLostAtTheCostOfADeadline) {
  for (int number = 0;; ++number) {
    SCOPED_TRACE(number);
    Couple two;
    two.hold_step(number, true);
    two.start("r");
    if (two.cluster.held.empty()) break;
    two.cluster.advance(kTimeout);
    two.expect_clean("r");
  }
}

// ---- Time ----

TEST(Lease, LastsAsLongWhateverTheClocksRead) {
  for (const bool sender_freezes : {false, true}) {
    Couple two({.clock_offset = 1h}, {.clock_offset = -1h});
    two.sender.open({"r", kTimeout});
    two.receiver.receive("r", 8);
    two.cluster.advance(10 * kLease);
    Cluster::freeze(sender_freezes ? two.sender : two.receiver);
    const Member& other = sender_freezes ? two.receiver : two.sender;
    two.cluster.advance(kLease * 6 / 10);
    EXPECT_EQ(other.state("r"), "pending");
    two.cluster.advance(kLease * 4 / 10);
    EXPECT_EQ(other.state("r"), "peer_lost");
    EXPECT_TRUE(says(other.error("r"), "silent for 1 s"));
  }
}

TEST(Deadline, SaysWhatWasAwaited) {
  Couple two;
  two.sender.send("unreserved", 8);
  two.receiver.receive("unoffered", 8);
  two.receiver.reserve("unpushed", two.receiver.pool.allocate(8), 1s);
  two.sender.open({"unpushed", kTimeout});
  two.sender.push("unpushed", two.sender.pool.allocate(8), {.end_token = 5});
  two.cluster.advance(kTimeout - 1ms);
  EXPECT_EQ(two.sender.state("unreserved"), "pending");
  two.cluster.advance(1ms);
  EXPECT_TRUE(says(two.sender.error("unreserved"), "after 30 s: no receiver came"));
  EXPECT_TRUE(says(two.receiver.error("unoffered"), "no sender came"));
  EXPECT_TRUE(says(two.sender.error("unpushed"), "prefill never pushed tokens 5-7 of layer 0"));

  two.cluster.stop_coordinator();
  two.sender.send("alone", 8);
  two.cluster.advance(kTimeout);
  EXPECT_EQ(two.sender.state("alone"), "unreachable");
}

TEST(Missing, AWantedTokenFailsBothSidesAtOnce) {
  Couple two;
  SlotLists slots = two.sender.pool.allocate(8);
  for (const char* const request : {"unpushed", "absent"}) {
    two.sender.open({request, kTimeout});
    two.receiver.receive(request, 8);
  }
  two.sender.push("unpushed", slots, {.layers = {{0}}});
  two.sender.finish("unpushed");
  EXPECT_EQ(two.sender.state("unpushed"), "missing");
  EXPECT_TRUE(says(two.receiver.error("unpushed"), "without pushing tokens 0-7 of layer 1"));
  slots["kv"][3] = -1;
  two.sender.push("absent", slots, {});
  EXPECT_EQ(two.sender.state("absent"), "missing");
  EXPECT_TRUE(says(two.receiver.error("absent"), "wants tokens 3 of layer 0"));
}

// ---- Peers ----

TEST(LostPeer, FailsEveryRankAtOnceAndNamesTheInvalidPages) {
  const Model model = Model::gqa(2, 4, 32);
  Cluster cluster;
  cluster.hold = holding(Step::Kind::kWire);
  std::vector<Member*> members;
  for (const Rank& rank : ranks_of(4, {2})) {
    members.emplace_back(&cluster.sender(model, {rank}))->send("r", 16);
    members.emplace_back(&cluster.receiver(model, {rank}))->receive("r", 16);
  }
  cluster.kill(*members[4]);
  members.erase(members.begin() + 4);
  for (const Member* const member : members) {
    EXPECT_EQ(member->state("r"), "peer_lost");
    EXPECT_TRUE(says(member->error("r"), "prefill/tp2"));
  }
  const int32_t page = members[1]->transfer("r").slots.at("kv")[0] / 16;
  EXPECT_TRUE(says(members[1]->error("r"), "invalid pages: " + std::to_string(page)));
}

TEST(LostPeer, WhileItStallsOthersStillGetStaging) {
  Couple two;
  Member& other = two.cluster.receiver(small_model(), {.instance = "other"});
  two.cluster.hold = [&](const Step& step) {
    return step.kind == Step::Kind::kWire && step.to == &two.receiver;
  };
  two.start("stalled", 500);
  Cluster::freeze(two.receiver);
  two.sender.send("r", 500);
  other.receive("r", 500);
  EXPECT_EQ(other.state("r"), "done");
  EXPECT_EQ(two.sender.node().buffers_in_use(), 2);
  two.cluster.advance(kLease);
  EXPECT_TRUE(two.sender.idle());
}

TEST(LostPeer, StagingComesBackFromAStuckDataPathThoughHeartbeatsFlow) {
  Couple two;
  two.cluster.hold = holding(Step::Kind::kWire);
  two.start("r");
  two.receiver.cancel("r");
  two.cluster.advance(kLease / 2);
  EXPECT_EQ(two.receiver.node().buffers_in_use(), 2);
  two.cluster.advance(kLease);
  two.expect_clean("r");
  two.cluster.hold = nullptr;
  two.start("next");
  EXPECT_EQ(two.receiver.state("next"), "done");
}

// ---- The coordinator ----

TEST(LostCoordinator, ARestartAtAnyStepCostsNothing) {
  for (int number = 0;; ++number) {
    SCOPED_TRACE(number);
    Couple two;
    two.hold_step(number, false);
    two.start("r");
    if (two.cluster.held.empty()) break;
    two.cluster.stop_coordinator();
    two.cluster.start_coordinator();
    two.cluster.release();
    EXPECT_EQ(two.sender.state("r"), "done");
    EXPECT_EQ(two.receiver.state("r"), "done");
    two.expect_clean("r");
  }
}

TEST(LostCoordinator, PairedTransfersFinishWithoutIt) {
  Couple two;
  two.cluster.hold = holding(Step::Kind::kGather);
  two.start("r");
  two.cluster.stop_coordinator();
  two.cluster.advance(5 * kLease);
  two.cluster.release();
  EXPECT_EQ(two.sender.state("r"), "done");
  EXPECT_EQ(two.receiver.state("r"), "done");
}

TEST(LostCoordinator, TheNextOnePassesOnWhatItDiedWith) {
  Couple two;
  two.cluster.hold = [](const Step& step) {
    return step.is<core::Pair>() || step.is<core::Fail>() || step.is<core::Extend>();
  };
  two.start("cancelled");
  two.sender.send("extended", 8);
  two.receiver.cancel("cancelled");
  two.receiver.extend("extended", 2 * kTimeout);
  two.cluster.stop_coordinator();
  two.cluster.hold = nullptr;
  two.cluster.advance(10s);
  two.cluster.start_coordinator();
  EXPECT_EQ(two.sender.state("cancelled"), "cancelled");
  two.cluster.advance(2 * kTimeout - 11s);
  EXPECT_EQ(two.sender.state("extended"), "pending");
  two.cluster.advance(1s);
  EXPECT_EQ(two.sender.state("extended"), "timeout");
}

TEST(LostCoordinator, ARivalThatItsSuccessorFavoursIsRefusedByTheSender) {
  Cluster cluster;
  Member& rival = cluster.receiver(small_model(), {.instance = "rival"});
  Member& sender = cluster.sender(small_model());
  Member& receiver = cluster.receiver(small_model());
  cluster.hold = holding(Step::Kind::kGather);
  sender.send("r", 8);
  receiver.receive("r", 8);
  cluster.stop_coordinator();
  rival.receive("r", 8);
  cluster.start_coordinator();
  EXPECT_TRUE(says(rival.error("r"), "prefill is already bound to decode"));
  cluster.release();
  EXPECT_EQ(receiver.state("r"), "done");
  EXPECT_EQ(rival.pool.first_difference(), "");
}

}  // namespace
}  // namespace kvferry::test
