// Nodes with both halves, paths that fail, and peers that stall.

#include <gtest/gtest.h>

#include "core/cluster.h"
#include "core/expectations.h"

namespace kvferry::test {
namespace {

Model paths_model() { return Model::gqa(2, 16, 64); }

bool is_on_the_wire(const Step& step) { return step.kind == Step::Kind::kWire; }

std::string path_of(const Member& member, const std::string& request) {
  return member.transfer(request).end.value().report.path;
}

TEST(BothHalves, NodesSendToEachOtherAtOnceOverOneLinkUnderFullStaging) {
  Cluster cluster;
  std::vector<Member*> nodes;
  for (const char* const name : {"a", "b", "c", "d"}) {
    nodes.push_back(&cluster.node(paths_model(),
                                  {.memory = {.num_pages = 64}, .instance = name, .buffers = 2}));
  }
  const auto each_pair = [&](auto visit) {
    for (size_t from = 0; from < nodes.size(); ++from) {
      for (size_t to = 0; to < nodes.size(); ++to) {
        if (from != to) visit(*nodes[from], *nodes[to], std::to_string(10 * from + to));
      }
    }
  };
  // All dial at once, and then all grant before any hears a grant.
  cluster.hold = [](const Step& step) { return step.is<core::Hello>(); };
  each_pair([](Member& from, Member& to, const std::string& id) {
    from.send(id, 20);
    to.receive(id, 20);
  });
  cluster.hold = [](const Step& step) { return step.is<core::Grant>(); };
  for (const Step& hello : std::exchange(cluster.held, {})) cluster.run(hello);
  cluster.release();

  each_pair([](Member& from, Member& to, const std::string& id) {
    EXPECT_EQ(from.state(id) + " " + to.state(id), "done done") << id << to.error(id);
    EXPECT_EQ(from.node().links().peer(to.id(), core::Role::kSender)->link,
              from.node().links().peer(to.id(), core::Role::kReceiver)->link);
    EXPECT_EQ(to.pool.first_difference(), "");
  });
}

TEST(Paths, OneThatNoGreetingCrossesIsNeverUsedOrReported) {
  Cluster cluster;
  Member& sender = cluster.sender(paths_model());
  Member& receiver = cluster.receiver(paths_model());
  receiver.deaf_to = {"staged"};
  sender.send("r", 20);
  receiver.receive("r", 20);
  cluster.advance(core::Patience().opening);
  EXPECT_EQ(path_of(sender, "r") + " " + path_of(receiver, "r"), "spare spare");
  EXPECT_TRUE(says(receiver.warnings.at(0),
                   "by spare, in the clear; staged: no greeting crossed it in time"));

  // It is tried again beside the requests that follow, which do not wait for that.
  const auto hand_over = [&](const std::string& request) {
    sender.send(request, 4);
    receiver.receive(request, 4);
    return path_of(receiver, request);
  };
  EXPECT_EQ(hand_over("still deaf"), "spare");
  cluster.advance(10 * kLease);
  receiver.deaf_to.clear();
  hand_over("meanwhile");
  EXPECT_EQ(hand_over("back"), "staged");
  EXPECT_EQ(receiver.warnings.size(), 1);
}

TEST(Paths, AFaultAtEitherEndMovesThePeerToTheNextAndLosesNoTransfer) {
  for (const bool at_sender : {false, true}) {
    Cluster cluster;
    Member& sender = cluster.sender(paths_model());
    Member& receiver = cluster.receiver(paths_model());
    cluster.hold = is_on_the_wire;
    sender.send("r", 40);
    receiver.receive("r", 40);
    cluster.run(cluster.held.front());
    Member& faulty = at_sender ? sender : receiver;
    cluster.run(
        {.run = [&] { faulty.node().channels().on_fault(faulty.channel, "a rail is down"); }});
    cluster.release();
    EXPECT_EQ(receiver.state("r"), "done");
    EXPECT_EQ(path_of(sender, "r") + " " + path_of(receiver, "r"), "staged+spare staged+spare");
    EXPECT_EQ(receiver.pool.first_difference(), "");
    ASSERT_EQ(receiver.warnings.size(), 1);
    EXPECT_TRUE(says(receiver.warnings[0], "after a fault, decode reaches prefill by spare"));
    EXPECT_TRUE(says(receiver.warnings[0], "a rail is down"));
  }
}

TEST(Paths, ATransportThatWasNamedNeverFallsBackAndIsTriedAgainLater) {
  Cluster cluster;
  Member& sender = cluster.sender(paths_model(), {.transports = {"staged"}});
  Member& receiver = cluster.receiver(paths_model());
  cluster.hold = is_on_the_wire;
  sender.send("r", 40);
  receiver.receive("r", 40);
  receiver.deaf_to = {"staged"};
  cluster.run(
      {.run = [&] { sender.node().channels().on_fault(sender.channel, "a rail is down"); }});
  cluster.release();
  cluster.advance(core::Patience().opening);
  for (const Member* const member : {&sender, &receiver}) {
    EXPECT_EQ(member->state("r"), "transport");
    EXPECT_TRUE(says(member->error("r"), "no transport works; staged: at prefill: a rail is down"));
  }
  receiver.deaf_to.clear();
  sender.send("again", 40);
  receiver.receive("again", 40);
  EXPECT_EQ(path_of(receiver, "again"), "staged");
}

TEST(Paths, OneThatFallsSilentIsLeftThoughEachRequestGivesUpWithinALease) {
  Cluster cluster;
  Member& sender = cluster.sender(paths_model());
  Member& receiver = cluster.receiver(paths_model());
  const auto hand_over = [&](const std::string& request) {
    sender.send(request, 1);
    receiver.receive(request, 1);
    cluster.advance(kLease / 4);
    receiver.cancel(request);
    return receiver.state(request);
  };
  ASSERT_EQ(hand_over("before"), "done");
  receiver.deaf_to = {"staged"};
  for (int i = 0; i < 3; ++i) EXPECT_EQ(hand_over(std::to_string(i)), "cancelled");
  for (int i = 3; i < 6; ++i) hand_over(std::to_string(i));
  EXPECT_EQ(hand_over("after"), "done");
  EXPECT_EQ(path_of(receiver, "after"), "spare");
}

TEST(Stalls, HoweverManyPeersFreezeAnotherMovesAndTheirTransfersSurvive) {
  for (const core::Role role : {core::Role::kSender, core::Role::kReceiver}) {
    Cluster cluster;
    const bool sends = role == core::Role::kSender;
    const auto add = [&](bool sender, const Place& place) -> Member& {
      return sender ? cluster.sender(paths_model(), place) : cluster.receiver(paths_model(), place);
    };
    const auto start = [](Member& member, bool sender, const std::string& request) {
      sender ? member.send(request, 64) : member.receive(request, 64);
    };
    Member& node = add(sends, {.memory = {.num_pages = 16}});
    std::vector<Member*> ranks;
    cluster.hold = is_on_the_wire;
    start(node, sends, "wide");
    for (int rank = 0; rank < 16; ++rank) {
      start(*ranks.emplace_back(&add(!sends, {.rank = {rank, 16}, .instance = "wide"})), !sends,
            "wide");
    }
    for (Member* const rank : ranks) Cluster::freeze(*rank);
    cluster.held.clear();
    cluster.release();
    ASSERT_EQ(node.node().buffers_in_use(), 8);

    Member& healthy = add(!sends, {.instance = "healthy"});
    start(node, sends, "small");
    start(healthy, !sends, "small");
    cluster.advance(kLease * 6 / 10);
    EXPECT_EQ(healthy.state("small"), "done");

    for (Member* const rank : ranks) cluster.thaw(*rank);
    cluster.advance(kLease * 3 / 10);
    EXPECT_EQ(node.state("wide"), "done") << node.error("wide");
    for (Member* const member : {&node, &healthy, ranks.front(), ranks.back()}) {
      EXPECT_EQ(member->pool.first_difference(), "");
      EXPECT_TRUE(member->warnings.empty());
    }
  }
}

}  // namespace
}  // namespace kvferry::test
