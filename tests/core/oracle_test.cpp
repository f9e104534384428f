// The oracle has to be able to fail.

#include <gtest/gtest.h>

#include <set>

#include "core/expectations.h"
#include "support/cases.h"
#include "support/gpu.h"

namespace kvferry::test {
namespace {

TEST(Oracle, NamesAWrongByteWhereverItIs) {
  for (const Order order : kEveryOrder) {
    const TestPool pool(Model::gqa(3, 4, 16), {1, 2}, {order, 4, 5, 3});
    const Plane plane = pool.cache().layout().parts[1].planes.at(2);
    auto* const head = static_cast<uint8_t*>(plane.base) + 3 * plane.page_stride +
                       2 * plane.token_stride + plane.head_stride;
    EXPECT_EQ(pool.first_difference(), "");
    head[16] ^= 1;
    EXPECT_TRUE(says(pool.first_difference(), "in no slot"));
    head[5] ^= 1;
    EXPECT_TRUE(says(pool.first_difference(), "byte 5 of head 3 of slot 14 in kv/v, layer 2"));
  }
}

void tell_requests_and_tokens_apart(Device device) {
  TestPool pool(Model::gqa(2, 2, 16), {}, {.device = device});
  SlotLists slots = pool.allocate(20);
  pool.expect("a", slots);
  EXPECT_NE(pool.first_difference(), "");
  pool.fill("b", slots);
  EXPECT_EQ(pool.first_difference(), "");
  pool.expect("a", slots, {.first_token = 19});
  EXPECT_NE(pool.first_difference(slots), "");
  EXPECT_EQ(pool.first_difference(slots, {.end_token = 19}), "");
  std::swap(slots["kv"][0], slots["kv"][1]);
  pool.expect("b", slots);
  EXPECT_NE(pool.first_difference(), "");
  pool.expect_anything(slots);
  EXPECT_EQ(pool.first_difference(), "");
}

TEST(Oracle, TellsRequestsAndTokensApart) { tell_requests_and_tokens_apart(Device::host()); }

TEST(Oracle, TellsThemApartOnAGpu) {
  KVFERRY_SKIP_WITHOUT_GPU();
  tell_requests_and_tokens_apart(Device::cuda());
}

TEST(Oracle, ItsCasesIncludeTheAwkwardOnes) {
  std::set<std::string> seen;
  for (uint64_t seed = 1; seed <= 200; ++seed) {
    Random random(seed);
    const Case drawn = draw_case(random);
    const int heads = drawn.model.groups[0].parts[0].total_heads;
    const int from = drawn.prefill.ranks[0].tp_size;
    const int to = drawn.decode.ranks[0].tp_size;
    const Tokens& tokens = drawn.tokens.begin()->second;
    if (heads > 1 && heads < from) seen.insert("too few heads");
    if (heads == 1 && from > 1 && to > 1) seen.insert("replicas");
    if (from % to != 0 && to % from != 0 && heads > std::max(from, to)) seen.insert("indivisible");
    if (std::ssize(drawn.prefill.ranks) > from && std::ssize(drawn.decode.ranks) > to)
      seen.insert("stages");
    if (drawn.model.groups.size() > 2) seen.insert("groups");
    if (tokens.fates.empty()) seen.insert("no tokens");
    if (tokens.skip_tokens % drawn.decode.memory.page_size != 0)
      seen.insert("a skip within a page");
  }
  EXPECT_EQ(seen.size(), 7) << testing::PrintToString(seen);
}

}  // namespace
}  // namespace kvferry::test
