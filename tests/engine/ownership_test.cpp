// No page is written after its release, and none is left held.

#include <deque>
#include <list>
#include <thread>

#include "engine/harness.h"
#include "engine/snare.h"
#include "engine/valve.h"
#include "support/gpu.h"
#include "support/random.h"

namespace kvferry::test {
namespace {

struct Route {
  const char* name;
  const char* transport;
  bool on_gpu;
  const char* token = "";
  /// The system's own calls then touch the pages.
  bool unstaged = false;
};

class Ownership : public testing::TestWithParam<Route> {
 protected:
  void SetUp() override {
    if (GetParam().on_gpu) {
      KVFERRY_SKIP_WITHOUT_GPU();
    }
    options.token = GetParam().token;
  }

  static bool can_snare() { return !GetParam().on_gpu && !GetParam().unstaged; }

  static Memory memory(int pages = 128) {
    return {.num_pages = pages, .device = GetParam().on_gpu ? Device::cuda() : Device::host()};
  }

  Coordinator coordinator{{.token = GetParam().token}};
  Options options = options_for(coordinator.address(), GetParam().transport);
};

INSTANTIATE_TEST_SUITE_P(
    , Ownership,
    testing::Values(Route{"Mapped", "mapped", false}, Route{"Ucx", "ucx", false},
                    Route{"Tcp", "tcp", false, "", true}, Route{"Tls", "tcp", false, "secret"},
                    Route{"UcxOnGpu", "ucx", true}, Route{"TcpOnGpu", "tcp", true}),
    [](const auto& route) { return route.param.name; });

/// The address of a slot in the third layer.
void* row_of(const TestPool& pool, int32_t slot) {
  const Part& part = pool.cache().layout().parts.front();
  const Plane& plane = part.planes.at(2);
  return static_cast<char*>(plane.base) + slot / part.page_size * plane.page_stride +
         slot % part.page_size * plane.token_stride;
}

TEST_P(Ownership, CancelledReceiveLeavesReusedPagesAlone) {
  Valve valve;
  Pair pair({.sending = options, .receiver_tap = valve.tap(), .source = memory()});
  valve.hold_from(5);
  const Placed first = pair.place("first", 500);
  const Outgoing outgoing = pair.send(first);
  const Incoming incoming = pair.receive(first);
  ASSERT_TRUE(eventually([&] { return valve.held() > 0 && valve.passed() == 4; }));

  incoming.cancel(true);
  pair.target.fill("second", first.to);
  valve.release();
  EXPECT_TRUE(ends_with(outgoing, ErrorCode::kCancelled));
  pair.move("through the same staging", 500);
}

TEST_P(Ownership, CancelWaitsForTheCopyThatIsRunning) {
  if (!can_snare()) GTEST_SKIP() << "only a host copy can be snared";
  for (const bool in_gather : {true, false}) {
    Pair pair({options});
    const Placed request = pair.place(in_gather ? "gather" : "scatter", 500);
    TestPool& pool = in_gather ? pair.source : pair.target;
    const SlotLists& slots = in_gather ? request.from : request.to;
    Snare snare(row_of(pool, slots.at("kv")[250]));
    const Transfer outgoing = pair.send(request);
    const Transfer incoming = pair.receive(request);
    ASSERT_TRUE(eventually(Snare::sprung));

    const Transfer& cancelled = in_gather ? outgoing : incoming;
    cancelled.cancel();
    EXPECT_THROW(cancelled.wait(50ms), TimeoutError);
    EXPECT_EQ(pool.claimed_slots(), 500);
    snare.release();
    EXPECT_TRUE(ends_with(cancelled, ErrorCode::kCancelled));
    pair.target.expect_anything(request.to);
    pool.fill("next", slots);
    EXPECT_TRUE(ends_with(in_gather ? incoming : outgoing, ErrorCode::kCancelled));
  }
}

TEST_P(Ownership, CancelStartsNoCopyThatWasWaiting) {
  if (!can_snare()) GTEST_SKIP() << "only a host copy can be snared";
  Pair pair({options});
  const Placed request = pair.place("cancelled", 500);
  Snare snare(row_of(pair.target, request.to.at("kv")[0]));
  const Transfer outgoing = pair.send(request);
  const Transfer incoming = pair.receive(request);
  ASSERT_TRUE(eventually(Snare::sprung));
  std::this_thread::sleep_for(50ms);  // for the next chunks to arrive

  incoming.cancel();
  EXPECT_THROW(incoming.wait(50ms), TimeoutError);
  snare.release();
  EXPECT_TRUE(ends_with(incoming, ErrorCode::kCancelled));
  EXPECT_TRUE(ends_with(outgoing, ErrorCode::kCancelled));
  pair.target.expect_anything(request.to, {.layers = std::vector{0, 1, 2}});
  EXPECT_EQ(pair.target.first_difference(), "");
}

TEST_P(Ownership, ReceiverThatWakesAfterTheLeaseIsNeverDone) {
  options.lease = 500ms;
  Valve valve;
  Pair pair({.sending = options, .receiver_tap = valve.tap(), .source = memory()});
  valve.freeze_at(1);
  const Placed request = pair.place("late", 4);
  const Incoming incoming = pair.receive(request);
  const Outgoing outgoing = pair.send(request);
  EXPECT_TRUE(ends_with(outgoing, ErrorCode::kPeerLost, {"silent for"}));
  pair.source.fill("someone else", request.from);

  valve.thaw();
  EXPECT_TRUE(ends_with(incoming, ErrorCode::kPeerLost));
  pair.target.expect_anything(request.to);
  pair.move("afterwards", 100);
}

TEST_P(Ownership, BytesAreThereAtTheMomentOfDone) {
  Valve slow([](int, core::Carried&) { std::this_thread::sleep_for(100us); });
  Pair pair({.sending = options, .receiver_tap = slow.tap(), .source = memory()});
  std::map<std::string, Placed> requests;
  for (const int tokens : {1000, 4, 4, 500, 4, 4}) {
    const std::string id = std::to_string(requests.size());
    const Placed& request = requests[id] = pair.place(id, tokens);
    pair.target.expect(id, request.to);
  }
  for (const auto& [id, request] : requests) {
    pair.receive(request);
    pair.send(request);
  }
  EXPECT_TRUE(eventually([&] {
    for (const Incoming& incoming : pair.receiver.poll()) {
      EXPECT_EQ(incoming.state(), State::kDone);
      EXPECT_EQ(pair.target.first_difference(requests.extract(incoming.request_id()).mapped().to),
                "");
    }
    return requests.empty();
  }));
}

TEST_P(Ownership, EveryPageComesBackFromAStormOfCancels) {
  // Two slots of staging, and a pool that is always full.
  options.staging_bytes = 2 * 8192;
  Pair pair({.sending = options, .source = memory(64)});
  Random random(7);
  std::deque<std::tuple<Placed, Outgoing, Incoming>> flying;
  int done = 0;
  const auto land = [&] {
    const auto& [request, outgoing, incoming] = flying.front();
    is_done(outgoing);
    if (is_done(incoming)) {
      pair.target.expect(request.id, request.to);
      EXPECT_EQ(pair.target.first_difference(request.to), "");
      ++done;
    } else {
      EXPECT_TRUE(ends_with(incoming, ErrorCode::kCancelled));
    }
    pair.target.wipe(request.to);
    pair.release(request);
    flying.pop_front();
  };

  constexpr int kRequests = 400;
  for (int number = 0; number < kRequests && !HasFailure(); ++number) {
    if (flying.size() == 32) land();
    const Placed request = pair.place(std::to_string(number), random.between(17, 32));
    flying.emplace_back(request, pair.send(request), pair.receive(request));
    if (!random.percent(30)) continue;
    const auto& [victim, outgoing, incoming] =
        flying[random.between(0, static_cast<int>(flying.size()) - 1)];
    const int sides = random.between(1, 3);
    if ((sides & 1) != 0) outgoing.cancel();
    if ((sides & 2) != 0) incoming.cancel();
  }
  while (!flying.empty()) land();
  EXPECT_GT(done, kRequests / 2);
  EXPECT_LT(done, kRequests);
}

TEST_P(Ownership, TwoNodesThatSendToEachOtherNeverJam) {
  options.staging_bytes = 2 * engine::buffer_bytes(16 << 10);
  std::array pools{TestPool(small_model(), {}, memory(256), 1),
                   TestPool(small_model(), {}, memory(256), 2)};
  std::array nodes{Node(pools[0].cache(), options), Node(pools[1].cache(), options)};
  std::vector<Transfer> transfers;
  std::vector<Placed> requests;
  for (int number = 0; number < 32; ++number) {
    const auto [from, to] = std::pair(number % 2, 1 - number % 2);
    const Placed& request = requests.emplace_back(
        Placed{std::to_string(number), pools[from].allocate(128), pools[to].allocate(128)});
    pools[from].fill(request.id, request.from);
    pools[to].expect(request.id, request.to);
  }
  for (int number = 0; number < 32; ++number) {
    const Placed& request = requests[number];
    transfers.push_back(nodes[number % 2].send(request.id, views_of(request.from)));
    transfers.push_back(nodes[1 - number % 2].receive(request.id, views_of(request.to)));
  }
  for (const Transfer& transfer : transfers) EXPECT_TRUE(is_done(transfer));
  // Each may have the other's pool mapped, and still neither waits for the other.
  for (Node& node : nodes) {
    node.close();
    EXPECT_FALSE(node.still_lends_pools());
  }
  for (const TestPool& pool : pools) EXPECT_TRUE(is_right_and_free(pool));
}

TEST_P(Ownership, ARequestPassesSixteenFrozenRanksWhoseOwnThenArrivesWhole) {
  options.lease = kPatience;
  const Model model = Model::gqa(4, 16, 128);
  Pair pair({.sending = options, .model = model, .source = memory(64)});
  std::array<Valve, 16> valves;
  std::list<TestPool> pools;
  std::vector<Incoming> wide;
  const SlotLists from = pair.source.allocate(256);
  pair.source.fill("wide", from);
  options.instance = "wide";
  for (const Rank& rank : ranks_of(16, {4})) {
    TestPool& pool = pools.emplace_back(model, rank, memory(32));
    const SlotLists to = pool.allocate(256);
    pool.expect("wide", to);
    valves[rank.tp_rank].freeze_at(1);
    wide.push_back(engine::Access::node(core::Role::kReceiver, pool.caches(), options,
                                        valves[rank.tp_rank].tap())
                       .receive("wide", views_of(to), {.timeout = kPatience}));
  }
  const Outgoing outgoing = pair.sender.send("wide", views_of(from), {.timeout = kPatience});
  // Those that come later get a buffer only because earlier ones have lost theirs.
  EXPECT_TRUE(eventually([&] { return std::ranges::all_of(valves, &Valve::frozen); }));
  pair.move("healthy", 64);

  for (Valve& valve : valves) valve.thaw();
  EXPECT_TRUE(is_done(outgoing));
  for (const Incoming& incoming : wide) EXPECT_TRUE(is_done(incoming));
  for (const TestPool& pool : pools) EXPECT_TRUE(is_right_and_free(pool));
}

TEST_P(Ownership, SmallRequestPassesAHugeOneOrphansAndAFrozenPeer) {
  Valve counter;
  Valve freezer;
  Pair pair({.sending = options, .receiver_tap = counter.tap(), .source = memory(512)});
  TestPool stalled_pool(small_model(), {}, memory());
  Receiver stalled =
      engine::Access::node(core::Role::kReceiver, stalled_pool.caches(), options, freezer.tap());
  freezer.freeze_at(1);
  const SlotLists stalled_from = pair.source.allocate(1000);
  pair.sender.send("stalled", views_of(stalled_from));
  stalled.receive("stalled", views_of(stalled_pool.allocate(1000)));
  ASSERT_TRUE(eventually([&] { return freezer.frozen(); }));
  for (int orphan = 0; orphan < 100; ++orphan) {
    pair.sender.send("orphan " + std::to_string(orphan), views_of(stalled_from));
  }

  const Placed huge = pair.place("huge", 6000);
  const Placed small = pair.place("small", 4);
  pair.target.expect(huge.id, huge.to);
  pair.target.expect(small.id, small.to);
  counter.hold_from(10);
  pair.send(huge);
  const Incoming huge_incoming = pair.receive(huge);
  ASSERT_TRUE(eventually([&] { return counter.passed() == 9; }));
  const Outgoing small_outgoing = pair.send(small);
  const Incoming small_incoming = pair.receive(small);
  ASSERT_TRUE(eventually([&] { return small_outgoing.skip_tokens().has_value(); }));

  // The huge one has 1,500 chunks.
  counter.hold_from(40);
  EXPECT_TRUE(is_done(small_incoming));
  EXPECT_EQ(huge_incoming.state(), State::kPending);
  counter.release();
  EXPECT_TRUE(is_done(huge_incoming));
  freezer.thaw();
}

TEST_P(Ownership, OneRanksFailureReachesAllThatArePending) {
  Valve breaker([](int number, core::Carried& carried) { carried.whole = number < 3; });
  std::array<Valve, 4> holders;
  std::list<TestPool> pools;
  std::vector<Transfer> transfers;
  for (const Rank& rank : ranks_of(4, {4})) {
    // Unless held up, the others would be done before they could hear of it.
    holders[rank.tp_rank].hold_from(1);
    options.instance = "decode";
    TestPool& target = pools.emplace_back(small_model(), rank, memory());
    const SlotLists to = target.allocate(1000);
    target.expect_anything(to);
    Valve& valve = rank.tp_rank == 2 ? breaker : holders[rank.tp_rank];
    transfers.push_back(
        engine::Access::node(core::Role::kReceiver, target.caches(), options, valve.tap())
            .receive("r", views_of(to)));

    options.instance = "prefill";
    TestPool& source = pools.emplace_back(small_model(), rank, memory());
    transfers.push_back(Sender(source.cache(), options).send("r", views_of(source.allocate(1000))));
  }
  for (const Transfer& transfer : transfers)
    EXPECT_TRUE(ends_with(transfer, ErrorCode::kTransport, {"decode/tp2"}));
  EXPECT_TRUE(ends_with(transfers[4], ErrorCode::kTransport, {"invalid pages: "}));
  for (const TestPool& pool : pools) EXPECT_TRUE(is_right_and_free(pool));
}

}  // namespace
}  // namespace kvferry::test
