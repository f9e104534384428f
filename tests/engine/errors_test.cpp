// What goes wrong between the sides ends with an error that says what, and changes no page.

#include "engine/harness.h"

namespace kvferry::test {
namespace {

class Errors : public testing::Test {
 protected:
  void expect_mismatch(const Model& sent, const Options& sending, int tokens,
                       std::initializer_list<std::string_view> words) {
    TestPool source(sent);
    TestPool target(small_model());
    const std::string id = std::to_string(++requests);
    const SlotLists from = source.allocate(tokens);
    source.fill(id, from);
    const Outgoing outgoing = Sender(source.cache(), sending).send(id, views_of(from));
    const Incoming incoming =
        Receiver(target.cache(), options).receive(id, views_of(target.allocate(20)));
    EXPECT_TRUE(ends_with(incoming, ErrorCode::kMismatch, words));
    EXPECT_TRUE(ends_with(outgoing, ErrorCode::kMismatch, words));
    EXPECT_TRUE(is_right_and_free(source));
    EXPECT_TRUE(is_right_and_free(target));
  }

  Coordinator coordinator;
  Options options = options_for(coordinator.address(), "mapped");
  int requests = 0;
};

TEST_F(Errors, MismatchNamesTheFieldAndBothValues) {
  expect_mismatch(small_model(), options, 21, {"token count", "21", "20"});
  expect_mismatch(Model::gqa(4, 4, 64), options, 20, {"head size", "64 bytes", "128 bytes"});
  expect_mismatch(Model::gqa(4, 2, 128), options, 20, {"total_heads", "2", "4"});
  expect_mismatch(Model::gqa(5, 4, 128), options, 20, {"total_layers", "5", "4"});
  expect_mismatch(Model::mla(4), options, 20, {"parts", "latent"});

  Options other = options;
  other.model = "newer weights";
  expect_mismatch(small_model(), other, 20, {"model differs", "\"newer weights\"", "\"test\""});
  other = options;
  other.transport = "ucx";
  expect_mismatch(small_model(), other, 20, {"transport differs", "\"ucx\"", "\"mapped\""});
}

TEST_F(Errors, AutoFollowsThePeerThatAsksForATransport) {
  Pair pair(
      {options_for(coordinator.address(), "ucx"), options_for(coordinator.address(), "auto")});
  EXPECT_TRUE(pair.move("a", 10).path.starts_with("ucx/"));
}

TEST_F(Errors, PeerThatNeverComesIsATimeout) {
  Pair pair({options});
  pair.move("joins the coordinator", 1);
  EXPECT_TRUE(
      ends_with(pair.send(pair.place("a", 10), 50ms), ErrorCode::kTimeout, {"no receiver came"}));
  EXPECT_TRUE(
      ends_with(pair.receive(pair.place("b", 10), 50ms), ErrorCode::kTimeout, {"no sender came"}));
}

TEST_F(Errors, UnreachableCoordinatorIsNamedAtTheDeadline) {
  coordinator.close();
  Pair pair({options});
  EXPECT_TRUE(ends_with(pair.send(pair.place("a", 10), 300ms), ErrorCode::kUnreachable,
                        {coordinator.address(), "refused"}));
}

TEST_F(Errors, TransfersWaitForACoordinatorOfTheListToComeUp) {
  Coordinator never;
  never.close();
  coordinator.close();
  options.coordinator = never.address() + ", " + coordinator.address();
  Pair pair({options});
  const Placed request = pair.place("early", 10);
  pair.send(request);
  const Incoming incoming = pair.receive(request);
  EXPECT_THROW(incoming.wait(20ms), TimeoutError);

  const Coordinator late({.listen = coordinator.address()});
  EXPECT_TRUE(is_done(incoming));
  pair.target.expect(request.id, request.to);
}

TEST_F(Errors, RequestIdStaysTextInTheMessage) {
  Pair pair({options});
  const Outgoing outgoing = pair.send(pair.place("a\n\x1b[2J", 1));
  outgoing.cancel();
  EXPECT_TRUE(ends_with(outgoing, ErrorCode::kCancelled, {R"(request "a\x0a\x1b[2J")"}));
}

}  // namespace
}  // namespace kvferry::test
