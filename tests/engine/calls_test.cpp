// What the public calls promise when nothing fails behind their backs.

#include <future>
#include <limits>
#include <thread>

#include "base/limits.h"
#include "coordinator/query.h"
#include "engine/harness.h"
#include "engine/valve.h"
#include "support/gpu.h"

namespace kvferry::test {
namespace {

class Calls : public testing::Test {
 protected:
  Coordinator coordinator;
  Options options = options_for(coordinator.address());
};

TEST_F(Calls, ReportCountsTheBytesAndNamesThePath) {
  Pair pair({options});
  const Report report = pair.move("a", 1000);
  EXPECT_EQ(report.payload_bytes, 1000 * 4096);
  EXPECT_EQ(report.wire_bytes, report.payload_bytes);
  EXPECT_EQ(report.path, "mapped/host");
  EXPECT_GT(report.seconds, 0);
}

TEST_F(Calls, PollGivesEachEndOnceAndNoneThatWaitHasReported) {
  Pair pair({options});
  const Placed waited = pair.place("waited", 20);
  const Placed polled = pair.place("polled", 20);
  const Incoming first = pair.receive(waited);
  const Incoming second = pair.receive(polled);
  EXPECT_TRUE(pair.receiver.poll().empty());
  EXPECT_THROW(first.wait(1ms), TimeoutError);
  EXPECT_EQ(pair.target.claimed_slots(), 40);

  pair.send(waited);
  pair.send(polled);
  EXPECT_TRUE(is_done(first));
  ASSERT_TRUE(eventually([&] { return second.state() == State::kDone; }));
  EXPECT_EQ(pair.receiver.poll(), std::vector{second});
  EXPECT_TRUE(pair.receiver.poll().empty());
  pair.target.expect(waited.id, waited.to);
  pair.target.expect(polled.id, polled.to);
}

TEST_F(Calls, MisuseIsRefusedAtTheCallAndChangesNothing) {
  Pair pair({options});
  const std::vector<int64_t> held{5, 6};
  const Incoming pending = pair.receiver.receive("pending", held);
  const auto receive = [&](const std::string& id, const std::vector<int64_t>& slots,
                           const ReceiveOptions& how = {}) {
    return [&pair, id, slots, how] { pair.receiver.receive(id, slots, how); };
  };
  EXPECT_TRUE(refuses(receive("a", {1, 2048}), "slot 2048 is out of range"));
  EXPECT_TRUE(refuses(receive("a", {1, int64_t{1} << 32}), "is out of range"));
  EXPECT_TRUE(refuses(receive("a", {1, 2, 1}), "slot 1 is repeated"));
  EXPECT_TRUE(refuses(receive("a", {4, 5}), "slot 5 is being written"));
  EXPECT_TRUE(refuses(receive("pending", {7}), "already pending"));
  EXPECT_TRUE(refuses(receive(std::string(1025, 'x'), {7}), "the limit is 1024"));
  EXPECT_TRUE(refuses(receive("", {7}), "the request id is empty"));
  EXPECT_TRUE(refuses(receive("a", {7}, {.skip_tokens = 2}), "only 1 slots"));
  EXPECT_TRUE(refuses(receive("a", {7}, {.timeout = 0s}), "timeout"));
  EXPECT_TRUE(
      refuses(receive("a", {7}, {.timeout = Seconds(std::numeric_limits<double>::quiet_NaN())}),
              "timeout"));
  EXPECT_TRUE(refuses(
      [&] {
        pair.receiver.receive("a", SlotGroups{{"other", held}});
      },
      "no group"));
  EXPECT_TRUE(refuses([&] { pending.wait_layer(4); }, "no layer 4"));
  EXPECT_TRUE(
      refuses([&] { Sender(pair.target.cache(), options).send("a", held); }, "being written"));
  EXPECT_TRUE(
      refuses([&] { pair.sender.send("a", held, {.payload = std::string((1 << 20) + 1, 'x')}); },
              "the limit is 1048576"));
  EXPECT_TRUE(
      refuses([&] { pair.sender.open("a", {.num_tokens = kMaxTokens + 1}); }, "num_tokens"));
  EXPECT_EQ(pair.target.claimed_slots(), 2);
  EXPECT_EQ(pending.state(), State::kPending);

  pending.cancel(true);
  pair.move("a", 10);
}

TEST_F(Calls, BadOptionsAreRefusedByName) {
  const TestPool pool(small_model());
  const auto start = [&](const std::function<void(Options&)>& change) {
    return [&pool, change, changed = options]() mutable {
      change(changed);
      Sender(pool.cache(), changed);
    };
  };
  EXPECT_TRUE(refuses(start([](Options& o) { o.coordinator = "nowhere"; }),
                      "coordinator must be host:port"));
  EXPECT_TRUE(
      refuses(start([](Options& o) { o.coordinator += ","; }), "coordinator must be host:port"));
  EXPECT_TRUE(refuses(start([](Options& o) { o.transport = "rdma"; }), "transport must be"));
  EXPECT_TRUE(refuses(start([](Options& o) { o.transport = "nccl"; }), "\"nccl\" cannot work"));
  EXPECT_TRUE(refuses(start([](Options& o) { o.compression = "zip"; }), "compression must be"));
  EXPECT_TRUE(refuses(start([](Options& o) { o.lease = 1ms; }), "lease"));
  EXPECT_TRUE(refuses(start([](Options& o) { o.staging_bytes = 100; }), "need at least 16384"));
  EXPECT_TRUE(refuses(start([](Options& o) { o.max_sms = -1; }), "max_sms"));
  EXPECT_TRUE(refuses(start([](Options& o) { o.metrics = "127.0.0.1:0"; }), "port other than 0"));
  EXPECT_TRUE(refuses(start([](Options& o) { o.listen = o.coordinator; }), "cannot listen"));
}

TEST_F(Calls, OneTransferMoreThanTheLimitIsRefused) {
  Coordinator gone;
  gone.close();
  const TestPool pool(small_model());
  Receiver receiver(pool.cache(), options_for(gone.address()));
  for (size_t i = 0; i < kMaxPendingTransfers; ++i) {
    receiver.receive(std::to_string(i), Slots(), {.timeout = 10 * kPatience});
  }
  EXPECT_TRUE(refuses([&] { receiver.receive("one more", Slots()); }, "limit of 65536"));
  receiver.close();
  EXPECT_EQ(receiver.poll().size(), kMaxPendingTransfers);
}

TEST_F(Calls, LayersArriveAsTheyArePushed) {
  Pair pair({options});
  const Placed request = pair.place("streamed", 100);
  const std::vector<int32_t>& slots = request.from.at("kv");
  const Outgoing outgoing = pair.sender.open(request.id, {.payload_later = true});
  EXPECT_EQ(outgoing.skip_tokens(), std::nullopt);
  const Incoming incoming =
      pair.receiver.receive(request.id, views_of(request.to), {.skip_tokens = 7});
  ASSERT_TRUE(eventually([&] { return outgoing.skip_tokens().has_value(); }));
  EXPECT_EQ(outgoing.skip_tokens()->at("kv"), 7);

  for (const int layer : {2, 0, 3, 1}) {
    EXPECT_THROW(incoming.wait_layer(layer, 1ms), TimeoutError);
    const PushOptions how{.first_token = 7, .layers = std::vector{layer}};
    outgoing.push(std::span(slots).subspan(7), how);
    EXPECT_TRUE(
        refuses([&] { outgoing.push(std::span(slots).subspan(7, 1), how); }, "pushed before"));
    incoming.wait_layer(layer, kPatience);
    const Portion arrived{.first_token = 7, .layers = std::vector{layer}};
    pair.target.expect(request.id, request.to, arrived);
    EXPECT_EQ(pair.target.first_difference(), "");
  }
  EXPECT_EQ(incoming.state(), State::kPending);
  outgoing.finish("first token");
  EXPECT_TRUE(is_done(incoming));
  EXPECT_EQ(incoming.payload(), "first token");
  EXPECT_TRUE(refuses([&] { outgoing.push(slots); }, "after finish"));
}

TEST_F(Calls, FinishFailsATransferThatLacksALayer) {
  Pair pair({options});
  const Placed request = pair.place("short", 30);
  const Incoming incoming = pair.receive(request);
  const Outgoing outgoing = pair.sender.open(request.id, {.num_tokens = 30});
  outgoing.push(request.from.at("kv"), {.layers = std::vector{0, 1, 3}});
  outgoing.finish();
  EXPECT_TRUE(ends_with(incoming, ErrorCode::kMissing, {"tokens 0-29 of layer 2"}));
  EXPECT_TRUE(ends_with(outgoing, ErrorCode::kMissing));
  pair.target.expect_anything(request.to);
}

TEST_F(Calls, CancelByIdReachesARankThatComesLater) {
  Pair pair({options});
  pair.receiver.cancel("refused");
  ASSERT_TRUE(eventually([&] {
    return !coordinator::query_status(coordinator.address(), {"refused"}, kPatience)
                .requests.empty();
  }));
  EXPECT_TRUE(ends_with(pair.send(pair.place("refused", 10)), ErrorCode::kCancelled));
}

TEST_F(Calls, ExtendKeepsAnOfferAliveWhileTheReceiverWaitsForRoom) {
  Pair pair({options});
  pair.move("connects", 1);
  const Placed request = pair.place("queued", 10);
  const Outgoing outgoing = pair.send(request, 1s);
  pair.receiver.extend(request.id, kPatience);
  EXPECT_THROW(outgoing.wait(1200ms), TimeoutError);
  EXPECT_TRUE(is_done(pair.receive(request)));
  pair.target.expect(request.id, request.to);
}

TEST_F(Calls, AnIdCannotBeUsedAgainAfterACancel) {
  Pair pair({options});
  pair.move("once the coordinator knows both", 1);
  const Placed request = pair.place("once", 10);
  const Outgoing outgoing = pair.send(request);
  outgoing.cancel(true);
  EXPECT_TRUE(ends_with(pair.send(request), ErrorCode::kDuplicate, {"a retry needs a new id"}));
}

TEST_F(Calls, CloseLetsTransfersDrainAndThenCancelsTheRest) {
  Valve valve;
  Pair pair({.sending = options, .receiver_tap = valve.tap()});
  valve.hold_from(3);
  const Placed slow = pair.place("slow", 200);
  const Incoming drained = pair.receive(slow);
  const Outgoing outgoing = pair.send(slow);
  ASSERT_TRUE(eventually([&] { return valve.held() > 0 && valve.passed() == 2; }));

  auto closing = std::async(std::launch::async, [&] { pair.receiver.close(kPatience); });
  ASSERT_TRUE(eventually([&] { return refuses([&] { pair.receive(slow); }, "closed"); }));
  valve.release();
  closing.get();
  EXPECT_EQ(drained.state(), State::kDone);
  EXPECT_TRUE(is_done(outgoing));
  pair.target.expect(slow.id, slow.to);

  const Outgoing orphan = pair.send(pair.place("orphan", 10));
  pair.sender.close(10ms);
  EXPECT_TRUE(ends_with(orphan, ErrorCode::kCancelled, {"was closed"}));
}

TEST_F(Calls, StatusShowsWhoOwnsWhichPages) {
  Pair pair({options});
  const std::vector<int32_t> from{32, 33, 34};
  const std::vector<int32_t> to{15, 16, 17};
  const auto states = [&] {
    std::string text;
    for (const auto& request :
         coordinator::query_status(coordinator.address(), {"r"}, kPatience).requests) {
      for (const core::ClaimStatus& claim : request.claims) {
        text += claim.state;
        for (const core::PageList& list : claim.pages) text += testing::PrintToString(list.pages);
        text += ";";
      }
    }
    return text;
  };
  pair.sender.send("r", from);
  EXPECT_TRUE(eventually([&] { return states() == "offered{ 2 };"; })) << states();
  pair.receiver.receive("r", to);
  EXPECT_TRUE(eventually([&] { return states() == "released;owned{ 0, 1 };"; })) << states();
  pair.target.expect_anything({{"kv", to}});
}

void call_from_many_threads(const Options& options, Device device) {
  Pair pair({.sending = options, .source = {.num_pages = 128, .device = device}});
  std::vector<Placed> requests;
  requests.reserve(4);
  for (int thread = 0; thread < 4; ++thread) requests.push_back(pair.place("data", 40));
  std::vector<std::jthread> threads;
  threads.reserve(requests.size());
  for (size_t thread = 0; thread < requests.size(); ++thread) {
    threads.emplace_back([&pair, request = requests[thread], thread]() mutable {
      for (int round = 0; round < 250; ++round) {
        request.id = std::to_string(1000 * thread + round);
        pair.send(request);
        ASSERT_TRUE(is_done(pair.receive(request)));
        if (round % 10 == 0) std::this_thread::sleep_for(1ms);
      }
    });
  }
  threads.clear();
  for (const Placed& request : requests) pair.target.expect("data", request.to);
}

TEST_F(Calls, MayComeFromManyThreads) { call_from_many_threads(options, Device::host()); }

TEST_F(Calls, MayComeFromThreadsThatHaveNeverUsedCuda) {
  KVFERRY_SKIP_WITHOUT_GPU();
  options.transport = "ucx";
  call_from_many_threads(options, Device::cuda(gpu::count() - 1));
}

}  // namespace
}  // namespace kvferry::test
