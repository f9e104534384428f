// The machines against a peer or a coordinator that breaks the protocol.

#include <gtest/gtest.h>

#include "core/cluster.h"
#include "core/expectations.h"

namespace kvferry::test {
namespace {

/// A transfer of 32 tokens of which layer 0 has been pushed, stopped before its first grant
/// arrives. Its plan has four pieces, two to a layer.
struct Stage {
  explicit Stage(bool direct = false)
      : sender(cluster.sender(Model::gqa(2, 2, 64), {.direct = direct})),
        receiver(cluster.receiver(Model::gqa(2, 2, 64), {.direct = direct})) {
    cluster.hold = [](const Step& step) {
      return step.is<core::Grant>() || step.kind != Step::Kind::kMessage;
    };
    sender.open({"r", kTimeout});
    receiver.receive("r", 32);
    SlotLists slots = sender.pool.allocate(32);
    sender.push("r", slots, {.layers = {{0}}});
    up = {{receiver.id(), receiver.transfer("r").claim}, {sender.id(), sender.transfer("r").claim}};
    down = {up.to, up.from};
  }

  /// Returns how many copies and grants the message has caused.
  size_t tell(Member& to, const core::Message& message) {
    const size_t before = cluster.held.size();
    cluster.run({.run = [&] {
      to.node().links().on_message(to.link_to(&to == &sender ? receiver : sender), message);
    }});
    return cluster.held.size() - before;
  }

  Cluster cluster;
  Member& sender;
  Member& receiver;
  core::Route up;
  core::Route down;
};

core::RangeSet span_of(int32_t begin, int32_t end) { return core::RangeSet({begin, end}); }

core::TokenSet tokens_of(int32_t begin, int32_t end) {
  return core::TokenSet(core::Range{begin, end});
}

TEST(Distrust, ASenderGathersOnlyWhatItHasOffered) {
  Stage honest;
  EXPECT_EQ(
      honest.tell(honest.sender,
                  core::Grant{honest.up, {}, {{0, 2}, tokens_of(0, 16)}, honest.sender.channel.id}),
      1);

  const std::vector<core::Region> regions{
      {{0, 1}, tokens_of(30, 33)},  // past the request
      {{0, 1}, tokens_of(kMaxTokens - 1, kMaxTokens)},
      {{1, 3}, tokens_of(0, 1)},  // a layer not yet pushed
      {{3, 5}, tokens_of(0, 1)},  // past the plan
      {{0, kMaxTokens}, tokens_of(0, 1)},
      {{0, 2}, tokens_of(0, 17)},  // more than a staging slot
      {{1, 1}, tokens_of(0, 1)},
      {{0, 1}, {}},
  };
  for (const core::Region& region : regions) {
    Stage stage;
    EXPECT_EQ(stage.tell(stage.sender, core::Grant{stage.up, {}, region}), 0);
    EXPECT_EQ(stage.sender.state("r"), "protocol");
    EXPECT_TRUE(stage.sender.idle());
  }
}

TEST(Distrust, ASenderGathersNothingForAPathWithoutStaging) {
  Stage stage(true);
  EXPECT_EQ(stage.tell(stage.sender, core::Grant{stage.up,
                                                 {},
                                                 {{0, 1}, tokens_of(0, 1)},
                                                 stage.sender.channel.id,
                                                 core::Staging::kNone}),
            0);
  EXPECT_EQ(stage.sender.state("r"), "protocol");
}

TEST(Distrust, AFloodOfGrantsFailsTheTransferInsteadOfPilingUp) {
  Stage stage;
  for (uint64_t chunk = 0; chunk < 2000; ++chunk) {
    stage.tell(
        stage.sender,
        core::Grant{
            stage.up, core::ChunkId{chunk}, {{0, 1}, tokens_of(0, 1)}, stage.sender.channel.id});
  }
  stage.cluster.release();
  EXPECT_TRUE(says(stage.sender.error("r"), "too many grants"));
  EXPECT_TRUE(stage.sender.idle());
}

TEST(Distrust, MessagesForAnotherClaimOrProcessAreIgnored) {
  Stage stage;
  stage.sender.send("other", 32);
  std::vector<core::Route> routes(4, stage.up);
  routes[0].to.claim = stage.sender.transfer("other").claim;
  routes[1].to.node = core::NodeId{77};
  routes[2].from.node = core::NodeId{77};
  routes[3].from.claim = core::ClaimId{77};
  for (const core::Route& route : routes) {
    EXPECT_EQ(
        stage.tell(stage.sender,
                   core::Grant{route, {}, {{0, 1}, tokens_of(0, 1)}, stage.sender.channel.id}),
        0);
    stage.tell(stage.sender, core::Release{route});
    stage.tell(stage.sender, core::Abort{route, {}});
  }
  EXPECT_EQ(stage.sender.state("r"), "pending");
  EXPECT_EQ(stage.sender.state("other"), "pending");
}

TEST(Distrust, AReceiverRefusesRangesThatAreNotInThePlan) {
  const std::vector<std::pair<core::RangeSet, core::Range>> ranges{
      {span_of(3, 5), {0, 32}}, {{}, {0, 32}}, {span_of(2, 4), {5, 5}}, {span_of(1, 3), {0, 32}}};
  for (const auto& [pieces, tokens] : ranges) {
    Stage stage;
    EXPECT_EQ(stage.tell(stage.receiver, core::Ready{stage.down, pieces, tokens}), 0);
    EXPECT_EQ(stage.receiver.state("r"), "protocol");
    EXPECT_EQ(stage.receiver.pool.first_difference(), "");
  }
}

TEST(Distrust, AReceiverTakesNoMoreTokensThanItHasSlotsFor) {
  Stage stage;
  EXPECT_EQ(stage.tell(stage.receiver, core::Ready{stage.down, span_of(2, 4), {32, kMaxTokens}}),
            0);
  EXPECT_EQ(stage.receiver.state("r"), "pending");
}

TEST(Distrust, ADirectRangeNeedsASlotForEachToken) {
  Stage stage(true);
  EXPECT_EQ(stage.tell(stage.receiver,
                       core::Ready{stage.down, span_of(2, 4), {0, 32}, {}, std::vector{1, 2, 3}}),
            0);
  stage.cluster.release();
  EXPECT_TRUE(says(stage.receiver.error("r"), "a range without its slots"));
}

TEST(Distrust, ConfirmingWhatHasNotLandedCountsForNothing) {
  Stage stage;
  stage.tell(stage.receiver, core::Ready{stage.down, span_of(2, 4), {0, 32}});
  for (uint64_t chunk = 0; chunk < 10; ++chunk) {
    stage.tell(stage.receiver, core::Confirm{stage.down, core::ChunkId{chunk}});
  }
  EXPECT_EQ(stage.receiver.state("r"), "pending");
  EXPECT_TRUE(stage.receiver.transfer("r").arrived_layers.empty());
}

TEST(Distrust, AWrongPairingMovesNoByte) {
  Cluster cluster;
  Member& sender = cluster.sender(Model::mla(1));
  Member& receiver = cluster.receiver(Model::mla(1));
  sender.send("a", 8);
  receiver.receive("b", 8);
  const core::Pair wrong{
      receiver.transfer("b").claim, {sender.id(), sender.transfer("a").claim}, "1"};
  cluster.run({.run = [&] { receiver.node().claims().on_coordinator_message(wrong); }});
  EXPECT_EQ(receiver.state("b"), "protocol");
  EXPECT_EQ(receiver.pool.first_difference(), "");
  receiver.receive("a", 8);
  EXPECT_EQ(receiver.state("a"), "done");
}

}  // namespace
}  // namespace kvferry::test
