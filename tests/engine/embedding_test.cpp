// Callbacks, the descriptor and the log sink.

#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <future>

#include "engine/harness.h"

namespace kvferry::test {
namespace {

bool is_readable(int descriptor, Seconds timeout = {}) {
  pollfd watched{.fd = descriptor, .events = POLLIN};
  return ::poll(&watched, 1, static_cast<int>(timeout.count() * 1000)) == 1;
}

TEST(Callbacks, EachRunsOnceAfterAnyEndWithTheSlotsFree) {
  const Coordinator coordinator;
  Pair pair({options_for(coordinator.address())});
  std::vector<State> seen;  // until the close, the node's thread's
  const auto watch = [&](const Incoming& incoming) {
    incoming.on_end([&, incoming] {
      seen.push_back(incoming.state());
      EXPECT_EQ(pair.target.claimed_slots(), 0);
    });
    return incoming;
  };
  const Placed request = pair.place("done", 100);
  const Incoming done = watch(pair.receive(request));
  pair.send(request);
  EXPECT_TRUE(is_done(done));
  pair.target.expect(request.id, request.to);
  std::promise<void> called;
  done.on_end([&] { called.set_value(); });
  EXPECT_EQ(called.get_future().wait_for(0s), std::future_status::ready);
  EXPECT_TRUE(eventually([&] { return !pair.sender.poll().empty(); }));

  watch(pair.receiver.receive("closed", Slots()));
  pair.receiver.close();
  EXPECT_EQ(seen, std::vector({State::kDone, State::kCancelled}));
}

TEST(Callbacks, OneMayStartATransferButNotWaitAndWhatItThrowsHarmsNothing) {
  const Coordinator coordinator;
  Pair pair({options_for(coordinator.address())});
  const Placed next = pair.place("next", 100);
  const Incoming first = pair.receiver.receive("first", Slots());
  std::promise<Incoming> started;
  first.on_end([] { throw std::runtime_error("a caller's fault"); });
  first.on_end([&] {
    const Incoming incoming = pair.receive(next);
    const char* const words = "cannot wait in a callback";
    EXPECT_TRUE(refuses([&] { incoming.wait(); }, words));
    EXPECT_TRUE(refuses([&] { incoming.wait_layer(0, 1s); }, words));
    EXPECT_TRUE(refuses([&] { incoming.cancel(/*wait=*/true); }, words));
    EXPECT_TRUE(refuses([&] { pair.receiver.drain(1s); }, words));
    EXPECT_TRUE(refuses([&] { pair.sender.close(); }, words));
    EXPECT_THROW(first.wait(), TransferError);
    started.set_value(incoming);
  });
  first.cancel();
  const Incoming incoming = started.get_future().get();
  pair.send(next);
  EXPECT_TRUE(is_done(incoming));
  pair.target.expect(next.id, next.to);
}

TEST(Callbacks, OneMayHoldTheLastHandleOfItsNode) {
  const Coordinator coordinator;
  const TestPool pool(small_model());
  std::weak_ptr<void> owner;
  {
    CacheLayout layout = pool.cache().layout();
    owner = layout.owner = std::make_shared<char>();
    Receiver receiver(KvCache(layout), options_for(coordinator.address()));
    const Incoming incoming = receiver.receive("r", Slots());
    incoming.on_end([incoming] { EXPECT_EQ(incoming.state(), State::kCancelled); });
  }
  EXPECT_FALSE(owner.expired());
  Sender other(pool.cache(), options_for(coordinator.address()));
  other.cancel("r");
  EXPECT_TRUE(eventually([&] { return owner.expired(); }));
}

TEST(Descriptor, IsReadableExactlyWhilePollHasSomething) {
  const Coordinator coordinator;
  const TestPool pool(small_model());
  Node node(pool.cache(), options_for(coordinator.address()));
  node.send("before", Slots()).cancel(/*wait=*/true);
  const int descriptor = node.descriptor();
  EXPECT_TRUE(is_readable(descriptor));
  EXPECT_EQ(node.poll().outgoing.size(), 1);

  const Incoming incoming = node.receive("in", Slots());
  EXPECT_FALSE(is_readable(descriptor));
  incoming.cancel();
  EXPECT_TRUE(is_readable(descriptor, kPatience));
  EXPECT_TRUE(static_cast<Sender&>(node).poll().empty());
  EXPECT_TRUE(is_readable(descriptor));
  EXPECT_TRUE(ends_with(incoming, ErrorCode::kCancelled));
  EXPECT_FALSE(is_readable(descriptor));
}

TEST(Descriptor, GivesAnEdgeForAnEndThatComesBetweenThePollsOfTheTwoRoles) {
  const Coordinator coordinator;
  const TestPool pool(small_model());
  Node node(pool.cache(), options_for(coordinator.address()));
  const int poller = epoll_create1(EPOLL_CLOEXEC);
  epoll_event event{.events = EPOLLIN | EPOLLET};
  ASSERT_EQ(epoll_ctl(poller, EPOLL_CTL_ADD, node.descriptor(), &event), 0);
  const auto has_edge = [&] { return epoll_wait(poller, &event, 1, 5000) == 1; };

  node.receive("in", Slots()).cancel();
  EXPECT_TRUE(has_edge());
  EXPECT_TRUE(static_cast<Sender&>(node).poll().empty());
  const Outgoing outgoing = node.send("out", Slots());
  outgoing.cancel();
  EXPECT_TRUE(eventually([&] { return outgoing.state() != State::kPending; }));
  EXPECT_EQ(static_cast<Receiver&>(node).poll().size(), 1);
  EXPECT_TRUE(has_edge());
  close(poller);
}

TEST(LogSink, GetsPrintableLinesOfItsLevelUntilItIsTakenAway) {
  const Coordinator coordinator;
  const TestPool pool(small_model());
  Receiver receiver(pool.cache(), options_for(coordinator.address()));
  std::string lines;
  const auto sink = [&](LogLevel level, std::string_view line) {
    if (level == LogLevel::kInfo) lines += line;
    throw std::runtime_error("a sink's fault");
  };
  const auto fail = [&](const char* id) { receiver.receive(id, Slots()).cancel(/*wait=*/true); };
  set_log_sink(sink);
  fail("too low");
  set_log_sink(sink, LogLevel::kInfo);
  fail("heard\n");
  set_log_sink({});
  fail("too late");
  EXPECT_NE(lines.find(R"(request "heard\x0a": cancelled)"), std::string::npos) << lines;
  EXPECT_EQ(lines.find("too "), std::string::npos) << lines;
}

}  // namespace
}  // namespace kvferry::test
