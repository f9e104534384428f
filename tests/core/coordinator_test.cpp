#include <gtest/gtest.h>

#include "core/expectations.h"
#include "core/protocol/coordinator_machine.h"
#include "support/frames.h"
#include "support/shards.h"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

class Table : public testing::Test {
 protected:
  static constexpr core::LinkId kPrefill{1};
  static constexpr core::LinkId kDecode{2};
  static constexpr core::ClaimId kClaim{1};

  static core::Hello hello_of(core::Role role, uint64_t id, core::Duration lease = 24h) {
    const char* const instance = role == core::Role::kSender ? "prefill" : "decode";
    return {.node = core::NodeId{id},
            .shard = shard_of(Model::mla(1), {}, role, instance),
            .lease = lease,
            .address = "here:1"};
  }

  static core::Claim reservation(core::ClaimId claim, const std::string& request) {
    return {.claim = claim, .request = request, .role = core::Role::kReceiver};
  }

  void SetUp() override {
    table.on_message(kPrefill, hello_of(core::Role::kSender, 1));
    table.on_message(kDecode, hello_of(core::Role::kReceiver, 2));
    table.take_deliveries();
  }

  std::vector<core::Delivery> tell(core::LinkId link, const core::Message& message) {
    table.on_message(link, message);
    return table.take_deliveries();
  }

  std::vector<core::Delivery> wait_until(core::Duration time) {
    table.set_time(core::Time(time));
    table.on_timer();
    return table.take_deliveries();
  }

  /// Such as "paired: sending 4 5, receiving 9".
  std::string row(const std::string& request) {
    const core::Status status = table.status({request});
    if (status.requests.empty()) return "unknown";
    std::string text = status.requests[0].state + ":";
    for (const core::ClaimStatus& claim : status.requests[0].claims) {
      text += (text.back() == ':' ? " " : ", ") + claim.state;
      for (const core::PageList& list : claim.pages) {
        for (const int32_t page : list.pages) text.append(" ").append(std::to_string(page));
      }
    }
    return text;
  }

  core::Status through_wire_status(const core::Query& query) {
    return std::get<core::Status>(through_wire(table.status(query)));
  }

  void hand_over(int number, const std::vector<int32_t>& pages) {
    const core::ClaimId claim{static_cast<uint64_t>(number)};
    tell(kDecode, reservation(claim, std::to_string(number)));
    tell(kDecode, core::Hold{claim, {"kv", pages}});
    tell(kDecode, core::Outcome{claim});
  }

  core::CoordinatorMachine table;
};

TEST_F(Table, OwnershipPassesFromPrefillToDecode) {
  tell(kPrefill, core::Claim{kClaim, "r"});
  tell(kPrefill, core::Hold{kClaim, {"kv", {5, 4}}});
  tell(kPrefill, core::Hold{kClaim, {"kv", {4, 7}}});
  EXPECT_EQ(row("r"), "offered: offered 4 5 7");
  EXPECT_EQ(table.status({}).nodes.at(0).held_pages, 3);

  const auto pairs = tell(kDecode, reservation(kClaim, "r"));
  ASSERT_EQ(pairs.size(), 1);
  EXPECT_EQ(pairs[0].link, kDecode);
  EXPECT_EQ(std::get<core::Pair>(*pairs[0].message).address, "here:1");
  tell(kDecode, core::Hold{kClaim, {"kv", {9}}});
  EXPECT_EQ(row("r"), "paired: sending 4 5 7, receiving 9");

  tell(kDecode, core::Outcome{kClaim});
  tell(kPrefill, core::Outcome{kClaim});
  EXPECT_EQ(row("r"), "done: released, owned 9");
  EXPECT_EQ(table.pending_claims(), 0);
  tell(kPrefill, core::Cancel{"r", {}});
  EXPECT_EQ(row("r"), "done: released, owned 9");
}

TEST_F(Table, ALostNodeFailsItsRequestsButOneThatLeavesDoesNot) {
  tell(kPrefill, core::Claim{kClaim, "left"});
  tell(kPrefill, core::Leave{});
  EXPECT_EQ(row("left"), "unknown");
  tell(kDecode, reservation(kClaim, "lost"));
  table.on_link_down(kDecode, "reset");
  EXPECT_EQ(row("lost"), "failed: released");
  EXPECT_EQ(table.status({"lost"}).requests[0].error, "the coordinator lost decode: reset");
  EXPECT_TRUE(table.status({}).nodes.empty());
}

TEST_F(Table, NodesThatDrainOrAreLostOrRefusedAreShownForAWhile) {
  tell(kPrefill, core::Drain{});
  table.on_link_down(kDecode, "reset");
  table.on_refused("10.0.0.9", "the tokens differ");
  const auto absent = [&] {
    std::string text;
    for (const core::AbsentStatus& node : through_wire_status({}).absent)
      text += (node.refused ? node.host : node.name) + ": " + node.reason + ";";
    return text;
  };
  EXPECT_TRUE(table.status({}).nodes.at(0).draining);
  EXPECT_EQ(absent(), "10.0.0.9: the tokens differ;decode: reset;");
  wait_until(core::CoordinatorMachine::kRefusalMemory);
  EXPECT_EQ(absent(), "decode: reset;");

  // Its successor makes up for it, even if that comes before a frozen one is given up.
  tell(core::LinkId{3}, hello_of(core::Role::kReceiver, 3));
  tell(core::LinkId{4}, hello_of(core::Role::kReceiver, 4));
  table.on_link_down(core::LinkId{3}, "silent");
  EXPECT_EQ(absent(), "");
  table.on_link_down(core::LinkId{4}, "reset");
  wait_until(core::CoordinatorMachine::kRefusalMemory + core::CoordinatorMachine::kMemory);
  EXPECT_EQ(absent(), "");
}

TEST_F(Table, ARankOfANewNameMakesUpForOneThatHadItsPlaceOnItsHost) {
  table.on_link_down(kDecode, "reset");
  core::Hello hello = hello_of(core::Role::kReceiver, 3);
  hello.shard.instance = "elsewhere";
  table.on_message(core::LinkId{3}, hello, "10.0.0.9");
  EXPECT_EQ(table.status({}).absent.size(), 1);
  hello.node = core::NodeId{4};
  hello.shard.instance = "restarted";
  table.on_message(core::LinkId{4}, hello);
  EXPECT_EQ(table.status({}).absent.size(), 0);
}

TEST_F(Table, AClaimThatIsRefusedAsADuplicateCountsAsAFailure) {
  tell(kDecode, reservation(kClaim, "r"));
  tell(kDecode, reservation(core::ClaimId{2}, "r"));
  EXPECT_EQ(table.outcomes()[core::number(ErrorCode::kDuplicate)], 1);
  const core::Status status = table.status({.failed = true});
  EXPECT_EQ(status.total.failed, 1);
  EXPECT_TRUE(says(status.pairs.at(0).last_error, "a retry needs a new id"));
}

TEST_F(Table, APairsRequestsCountOnceAndForAMinute) {
  const core::Failure late{ErrorCode::kTimeout, "late"};
  const std::vector<std::optional<core::Failure>> ends{std::nullopt, std::nullopt, late,
                                                       core::Failure{}};
  for (uint64_t number = 1; number <= ends.size(); ++number) {
    const core::ClaimId claim{number};
    tell(kPrefill, core::Claim{claim, std::to_string(number)});
    tell(kDecode, reservation(claim, std::to_string(number)));
    tell(kDecode, core::Outcome{claim, ends[number - 1], "prefill", 1000, 2s, 1s});
    tell(kPrefill, core::Outcome{claim, ends[number - 1]});
  }
  tell(kPrefill, core::Claim{core::ClaimId{9}, "unwanted"});
  tell(kPrefill, core::Outcome{core::ClaimId{9}, late});

  wait_until(59s);
  const core::Status status = through_wire_status({});
  ASSERT_EQ(status.pairs.size(), 2);
  const core::PairStatus& pair = status.pairs[0];
  EXPECT_EQ(pair.sender + " " + pair.receiver + " " + pair.last_error, "prefill decode late");
  EXPECT_EQ(std::tuple(pair.done, pair.failed, pair.cancelled, pair.payload_bytes),
            std::tuple(2, 1, 1, 4000));
  EXPECT_EQ(std::tuple(pair.reports, pair.waiting_s, pair.moving_s), std::tuple(4, 8, 4));
  EXPECT_EQ(status.pairs[1].receiver, "");
  EXPECT_EQ(std::tuple(status.total.failed, status.window_s), std::tuple(2, 59));

  EXPECT_EQ(table.status({.failed = true}).requests.size(), 2);
  const core::Status narrow = table.status({.node = "decode", .failed = true});
  EXPECT_EQ(std::tuple(narrow.nodes.size(), narrow.pairs.size()), std::tuple(1, 1));
  EXPECT_EQ(narrow.requests.at(0).id, "3");
  wait_until(60s);
  EXPECT_TRUE(table.status({}).pairs.empty());
}

TEST(PairTotals, PairsPastTheLimitShareARowUntilOthersHaveAged) {
  core::PairTotals totals;
  for (size_t number = 0; number < core::PairTotals::kMaxPairs + 5; ++number)
    totals.add_report({std::to_string(number), "decode"}, {}, true, {});
  const std::vector<core::PairStatus> rows = totals.rows({});
  EXPECT_EQ(rows.size(), core::PairTotals::kMaxPairs + 1);
  EXPECT_EQ(std::tuple(rows[0].sender, rows[0].done), std::tuple(std::string("(others)"), 5));
  totals.add_report({"new", "decode"}, {}, true, core::Time(1min));
  EXPECT_EQ(totals.rows(core::Time(1min)).at(0).sender, "new");
}

TEST_F(Table, ASilentNodeIsDroppedAfterItsOwnLease) {
  tell(core::LinkId{3}, hello_of(core::Role::kSender, 3, 2s));
  wait_until(2s - 1ms);
  EXPECT_TRUE(table.is_member(core::LinkId{3}));
  EXPECT_FALSE(wait_until(2s).at(0).message);
  EXPECT_FALSE(table.is_member(core::LinkId{3}));
  EXPECT_TRUE(table.is_member(kPrefill));
}

TEST_F(Table, ANodesNewLinkReplacesItsOldOne) {
  tell(kPrefill, core::Claim{kClaim, "r"});
  tell(core::LinkId{3}, hello_of(core::Role::kSender, 1));
  table.on_link_down(kPrefill, "reset");
  tell(core::LinkId{3}, core::Claim{kClaim, "r"});
  EXPECT_EQ(row("r"), "offered: offered");
}

TEST_F(Table, AClaimWhoseOutcomeNeverComesLapses) {
  const core::LinkId link{3};
  tell(link, hello_of(core::Role::kSender, 3, 2s));
  tell(link, core::Claim{kClaim, "r", {}, 5s});
  tell(kDecode, core::Extend{"r", 10s});
  for (auto time = 1s; time <= 12s; ++time) {
    EXPECT_EQ(table.pending_claims(), 1);
    wait_until(time);
    tell(link, core::Heartbeat{});
  }
  EXPECT_EQ(row("r"), "failed: released");
}

TEST_F(Table, StrangersGetAStatusOrNothing) {
  auto answer = tell(core::LinkId{3}, core::Query{});
  ASSERT_EQ(answer.size(), 2);
  EXPECT_EQ(std::get<core::Status>(*answer[0].message).nodes.size(), 2);
  EXPECT_FALSE(answer[1].message);
  answer = tell(core::LinkId{4}, core::Claim{kClaim, "r"});
  ASSERT_EQ(answer.size(), 1);
  EXPECT_FALSE(answer[0].message);
  EXPECT_EQ(row("r"), "unknown");
}

TEST_F(Table, ANodeOfAnotherVersionIsRefusedWithBoth) {
  core::Hello newer = hello_of(core::Role::kSender, 3);
  newer.version = 3;
  const auto answer = tell(core::LinkId{4}, through_wire(newer));
  ASSERT_EQ(answer.size(), 2);
  EXPECT_TRUE(says(std::get<core::Refusal>(*answer[0].message).failure.message,
                   "protocol version differs: one end speaks version 3, the other version 2"));
  EXPECT_FALSE(table.is_member(core::LinkId{4}));
}

TEST_F(Table, EndedIdsAreRememberedForAStatedTime) {
  hand_over(1, {3});
  wait_until(core::CoordinatorMachine::kMemory - 1s);
  EXPECT_EQ(row("1"), "done: owned 3");
  EXPECT_EQ(table.next_timer(), core::Time(core::CoordinatorMachine::kMemory));
  wait_until(core::CoordinatorMachine::kMemory);
  EXPECT_EQ(row("1"), "unknown");
}

TEST_F(Table, EndedIdsAreRememberedUpToAStatedCount) {
  tell(kPrefill, core::Claim{kClaim, "pending"});
  constexpr int kMost = core::CoordinatorMachine::kMaxRemembered;
  for (int number = 0; number < kMost + 500; ++number) hand_over(number, {1});
  EXPECT_EQ(row("499"), "unknown");
  EXPECT_EQ(row("500"), "done: owned 1");
  const auto status = std::get<core::Status>(through_wire(table.status({})));
  EXPECT_EQ(status.requests.at(0).id, "pending");
  EXPECT_EQ(std::ssize(status.requests) + status.omitted_requests, kMost + 1);
}

TEST_F(Table, OnlyTheLatestRequestsKeepTheirPageLists) {
  for (int number = 0; number < 5; ++number) hand_over(number, numbers(0, 1 << 18));
  EXPECT_EQ(row("0"), "done: owned");
  EXPECT_EQ(table.status({"1"}).requests.at(0).claims.at(0).pages.at(0).pages.size(), 1 << 18);
}

TEST_F(Table, ClaimsPastTheLimitAreRefusedAtOnce) {
  constexpr uint64_t kMost = core::CoordinatorMachine::kMaxPendingClaims;
  for (uint64_t number = 0; number < kMost; ++number) {
    table.on_message(kPrefill, core::Claim{core::ClaimId{number}, std::to_string(number)});
  }
  const auto answer = tell(kDecode, reservation(kClaim, "one more"));
  ASSERT_EQ(answer.size(), 1);
  EXPECT_EQ(std::get<core::Fail>(*answer[0].message).failure.code, ErrorCode::kRefused);
  EXPECT_EQ(table.pending_claims(), kMost);
}

}  // namespace
}  // namespace kvferry::test
