#include "core/protocol/mismatch.h"

#include <gtest/gtest.h>

#include "core/cluster.h"
#include "core/expectations.h"
#include "support/shards.h"

namespace kvferry::test {
namespace {

/// What is said when the receiver differs from the sender by `change`.
std::string mismatch_after(const std::function<void(core::Shard&)>& change) {
  const Model model = Model::gqa(4, 8, 256);
  core::Shard receiver = shard_of(model, {1, 2}, core::Role::kReceiver, "decode");
  change(receiver);
  const auto failure =
      core::find_mismatch(shard_of(model, {}, core::Role::kSender, "prefill"), receiver);
  return failure ? failure->message : "";
}

TEST(Mismatch, NamesTheFieldAndBothValues) {
  using core::Shard;
  const std::vector<std::pair<void (*)(Shard&), const char*>> cases{
      {[](Shard& s) { s.model = "tuned"; },
       R"(model differs: prefill sends "model", decode/tp1 holds "tuned")"},
      {[](Shard& s) { s.groups[0].name = "full"; },
       R"(groups differs: prefill sends "kv", decode/tp1 holds "full")"},
      {[](Shard& s) { s.groups[0].format = "scale 0.5"; },
       R"(format differs: prefill sends "test", decode/tp1 holds "scale 0.5")"},
      {[](Shard& s) { s.groups[0].total_layers = 5; },
       "total_layers differs: prefill sends 4, decode/tp1/layers 0-3 holds 5"},
      {[](Shard& s) { s.groups[0].parts.pop_back(); },
       R"(parts differs in layer 0: prefill sends "k", "v", decode/tp1 holds "k")"},
      {[](Shard& s) {
         s.groups[0].parts[1].layers = core::RangeSet({0, 3});
       },
       "parts differs in layer 3"},
      {[](Shard& s) { s.groups[0].parts[1].dtype = "float16"; },
       R"(dtype differs for part "v": prefill sends bfloat16, decode/tp1 holds float16)"},
      {[](Shard& s) { s.groups[0].parts[0].head_bytes = 128; },
       R"(head size differs for part "k": prefill sends 256 bytes, decode/tp1 holds 128 bytes)"},
      {[](Shard& s) { s.groups[0].parts[0].total_heads = 4; },
       R"(total_heads differs for part "k": prefill sends 8, decode/tp1 holds 4)"},
  };
  for (const auto& [change, message] : cases) EXPECT_TRUE(says(mismatch_after(change), message));
  EXPECT_EQ(mismatch_after([](Shard&) {}), "");
}

TEST(Mismatch, MissingLayersAreOneOnlyIfNoOtherStageCanHaveThem) {
  const auto drop_a_layer = [](core::Shard& shard) {
    for (core::PartShape& part : shard.groups[0].parts) part.layers = core::RangeSet({1, 4});
  };
  EXPECT_EQ(mismatch_after(drop_a_layer), "");
  EXPECT_TRUE(says(mismatch_after([&](core::Shard& shard) {
                     drop_a_layer(shard);
                     shard.alone = true;
                   }),
                   "the set of layers differs: prefill sends 0-3, decode/tp1 holds 1-3"));
}

TEST(Mismatch, UsersTextCannotSteerATerminal) {
  EXPECT_TRUE(says(mismatch_after([](core::Shard& s) { s.model = "\x1b[2J\"{}é\xff"; }),
                   R"("\x1b[2J\"{}é\xff")"));
}

void expect_mismatch(Member& sender, int sent, Member& receiver, int reserved,
                     std::string_view message) {
  sender.send("r", sent);
  receiver.receive("r", reserved);
  for (const Member* const member : {&sender, &receiver}) {
    EXPECT_EQ(member->state("r"), "mismatch");
    EXPECT_TRUE(says(member->error("r"), message));
    EXPECT_EQ(member->pool.first_difference(), "");
    EXPECT_TRUE(member->idle());
  }
}

TEST(Mismatch, OfTheCachesFailsBothSidesAndLeavesThePoolsAlone) {
  Cluster cluster;
  expect_mismatch(cluster.sender(Model::mla(2, 1152)), 8, cluster.receiver(Model::mla(2, 576)), 8,
                  "head size differs");
}

TEST(Mismatch, OfTheTokenCountIsNeverTruncated) {
  for (const int reserved : {7, 9}) {
    Cluster cluster;
    expect_mismatch(
        cluster.sender(Model::mla(2)), 8, cluster.receiver(Model::mla(2)), reserved,
        "token count differs: prefill sends 8, decode holds " + std::to_string(reserved));
  }
}

TEST(Mismatch, APushPastAnAdoptedCountIsOne) {
  Cluster cluster;
  Member& sender = cluster.sender(Model::mla(2));
  sender.open({"r", kTimeout});
  cluster.receiver(Model::mla(2)).receive("r", 8);
  sender.push("r", sender.pool.allocate(9), {});
  EXPECT_TRUE(says(sender.error("r"), "token count differs: prefill sends 9, decode holds 8"));
}

TEST(Mismatch, AHeadThatNoChunkHoldsSaysWhatToChange) {
  Cluster cluster;
  expect_mismatch(cluster.sender(Model::mla(1, 5000)), 8, cluster.receiver(Model::mla(1, 5000)), 8,
                  "give both more staging_bytes");
}

TEST(Mismatch, RanksOfOneInstanceMustAgreeOnItsSize) {
  Cluster cluster;
  Member& first = cluster.sender(Model::mla(1), {.rank = {0, 2}});
  first.send("r", 8);
  cluster.sender(Model::mla(1), {.rank = {1, 4}}).send("r", 8);
  EXPECT_TRUE(says(first.error("r"), "tp_size differs within one instance"));
}

}  // namespace
}  // namespace kvferry::test
