// What every transport must do, between two processes. Both run each test, one as either side.

#include <unistd.h>

#include <cstdlib>
#include <deque>
#include <thread>

#include "engine/instances.h"
#include "support/gpu.h"
#include "support/narrowing.h"
#include "transport/partner.h"
#include "transport/virtual_pool.h"

namespace kvferry::test {
namespace {

struct Way {
  const char* name;
  std::string transport;
  bool on_gpu;
  /// UCX_TLS, or null.
  const char* ucx_transports;
  std::string path;
  std::string token = {};
  int page_size = 16;
};

void PrintTo(const Way& way, std::ostream* out) { *out << way.name; }

/// One side's pool and node.
struct End {
  End(bool sends, const Options& options, const Memory& memory)
      : pool(small_model(), {}, memory, sends ? 1 : 2) {
    sends ? void(sender.emplace(pool.cache(), options))
          : void(receiver.emplace(pool.cache(), options));
  }
  ~End() { EXPECT_TRUE(is_right_and_free(pool)); }
  End(const End&) = delete;
  End& operator=(const End&) = delete;

  Transfer start(const std::string& id, const SlotLists& slots) {
    if (receiver) return receiver->receive(id, views_of(slots), {.timeout = kPatience});
    pool.fill(id, slots);
    return sender->send(id, views_of(slots), {.timeout = kPatience});
  }

  /// Waits for the end, whichever it is, checks the pages if it was DONE, and reuses them at once.
  void settle(const Transfer& transfer, const SlotLists& slots) {
    if (is_done(transfer)) {
      pool.expect(transfer.request_id(), slots);
      EXPECT_EQ(pool.first_difference(slots), "");
    }
    ASSERT_NE(transfer.state(), State::kPending);
    pool.fill("another owner", slots);
    pool.release(slots);
  }

  Report move(const std::string& id, int tokens) {
    const SlotLists slots = pool.allocate(tokens);
    const Transfer transfer = start(id, slots);
    EXPECT_TRUE(is_done(transfer));
    settle(transfer, slots);
    return transfer.report();
  }

  /// A request that cannot be done, because its payload never comes.
  Transfer start_endless(const std::string& id, const SlotLists& slots) {
    if (receiver) return start(id, slots);
    Outgoing outgoing = sender->open(id, {.timeout = kPatience, .payload_later = true});
    outgoing.push(slots.at("kv"));
    return endless.emplace_back(outgoing);
  }

  /// On the sending side, waits until the receiver has taken up every endless request.
  void await_binding() const {
    for (const Outgoing& outgoing : endless) {
      EXPECT_TRUE(eventually([&] { return outgoing.skip_tokens().has_value(); }));
    }
  }

  TestPool pool;
  std::optional<Sender> sender;
  std::optional<Receiver> receiver;
  std::vector<Outgoing> endless;
};

class Conformance : public testing::TestWithParam<Way> {
 protected:
  void SetUp() override {
    if (way.on_gpu) {
      KVFERRY_SKIP_WITHOUT_GPU();
    }
    way.ucx_transports != nullptr ? setenv("UCX_TLS", way.ucx_transports, 1) : unsetenv("UCX_TLS");
    // NCCL takes two ranks on one GPU only if it believes them to be on two machines.
    setenv("NCCL_HOSTID", std::to_string(getpid()).c_str(), 1);
    setenv("NCCL_RAS_ENABLE", "0", 1);
    if (leads) coordinator.emplace(CoordinatorOptions{.token = way.token});
    partner.emplace(leads ? coordinator->address() : "");
    options = options_for(partner->message(), way.transport);
    options.token = way.token;
    options.staging_bytes = 16 * (132 << 10);
  }

  void TearDown() override {
    if (partner) partner->meet();
  }

  /// The leader's transfers end as lost when its partner is killed in the middle of one.
  void lose_partner_in_flight(bool leader_sends) {
    End end(leads == leader_sends, options, memory);
    end.move("connects", 16);
    const SlotLists slots = end.pool.allocate(4000);
    partner->meet();
    const Transfer transfer = end.start_endless("cut short", slots);
    end.await_binding();
    partner->meet();
    if (!leads) return partner->meet();
    partner->kill();
    EXPECT_TRUE(ends_with(transfer, ErrorCode::kPeerLost));
    end.settle(transfer, slots);

    // Nothing stays with the dead: a new peer gets the node's full service. NCCL cannot have that
    // peer in this process.
    if (way.transport == "nccl") return;
    End successor(!leader_sends, options, memory);
    const std::jthread other_side([&] { successor.move("afterwards", 4000); });
    end.move("afterwards", 4000);
  }

  /// Two ranks that hold alternate tokens publish 300, and stream 200 of them.
  void offer_from_context_ranks() {
    std::deque<TestPool> pools;
    std::deque<Sender> senders;
    std::vector<Outgoing> offers;
    std::vector<Outgoing> streams;
    options.instance = "holder";
    for (const int rank : {0, 1}) {
      TestPool& pool =
          pools.emplace_back(small_model(), Rank{.cp_rank = rank, .cp_size = 2}, memory);
      SlotLists slots = pool.allocate(300);
      std::vector<int32_t>& own = slots.at("kv");
      for (size_t token = 1 - rank; token < own.size(); token += 2) own[token] = -1;
      pool.fill("text", slots);
      Sender& sender = senders.emplace_back(pool.cache(), options);
      offers.push_back(sender.publish("standing", own));
      streams.push_back(sender.open("stream", {.timeout = kPatience}));
      streams.back().push(std::span<const int32_t>(own).first(200));
      streams.back().finish({.num_tokens = int64_t{200}});
    }
    partner->meet();
    for (const Outgoing& stream : streams) EXPECT_TRUE(is_done(stream));
    for (const Outgoing& offer : offers) {
      EXPECT_EQ(offer.state(), State::kPending);
      offer.cancel(true);
    }
    for (const TestPool& pool : pools) EXPECT_TRUE(is_right_and_free(pool));
  }

  void take_from_context_ranks(const std::string& path) {
    TestPool pool(options.convert ? Narrowing::narrowed(small_model()) : small_model(), {}, memory);
    const KvCache cache =
        options.convert ? KvCache(Narrowing::scaled(pool.cache().layout())) : pool.cache();
    Narrowing narrowing(small_model(), {}, memory);
    Receiver receiver(cache, options);
    const auto check = [&](const Incoming& incoming, const SlotLists& slots, int tokens) {
      ASSERT_TRUE(is_done(incoming));
      EXPECT_EQ(incoming.report().path, path);
      EXPECT_EQ(incoming.num_tokens().value().at("kv"), tokens);
      const Portion portion{.end_token = tokens};
      if (!options.convert) return pool.expect("text", slots, portion);
      EXPECT_EQ(narrowing.first_difference(cache, "text", slots, portion), "");
      pool.expect_anything(slots, portion);
    };
    for (const int tokens : {300, 77}) {
      const SlotLists slots = pool.allocate(tokens);
      check(receiver.fetch("standing", views_of(slots), {.timeout = kPatience}), slots, tokens);
    }
    const SlotLists room = pool.allocate(250);
    check(receiver.receive("stream", views_of(room),
                           {.timeout = kPatience, .min_tokens = int64_t{100}}),
          room, 200);
    EXPECT_TRUE(is_right_and_free(pool));
    partner->meet();
  }

  const Way& way = GetParam();
  const bool leads = Partner::leads();
  const Memory memory{.page_size = way.page_size,
                      .num_pages = 4096 / way.page_size,
                      .device = way.on_gpu ? Device::cuda() : Device::host()};
  std::optional<Coordinator> coordinator;
  std::optional<Partner> partner;
  Options options;
};

/// Set where UCX_NET_DEVICES names an RDMA port, to the path that it gives, such as "ucx/rc_verbs".
const char* rdma_path() { return std::getenv("KVFERRY_TEST_RDMA_PATH"); }

std::vector<Way> host_ways() {
  if (rdma_path() != nullptr) return {{"HostUcxRdma", "ucx", false, "rc", rdma_path()}};
  return {{"HostMapped", "mapped", false, nullptr, "mapped/host"},
          {"HostMappedLongRuns", "mapped", false, nullptr, "mapped/host", "", 64},
          {"HostUcxShared", "ucx", false, nullptr, "ucx/sysv"},
          {"HostUcxTcp", "ucx", false, "tcp", "ucx/tcp"},
          {"HostTcp", "tcp", false, nullptr, "tcp"},
          {"HostTls", "tcp", false, nullptr, "tls", "a token"}};
}

std::vector<Way> gpu_ways() {
  return {{"GpuMapped", "auto", true, nullptr, "mapped/gpu"},
          {"GpuUcxIpc", "ucx", true, nullptr, "ucx/cuda_ipc"},
          {"GpuUcxTcp", "ucx", true, "tcp", "ucx/tcp"},
          {"GpuTcp", "tcp", true, nullptr, "tcp"},
          {"GpuTls", "tcp", true, nullptr, "tls", "a token"},
          {"GpuNccl", "nccl", true, nullptr, "nccl"}};
}

std::string name_of(const testing::TestParamInfo<Way>& way) { return way.param.name; }

INSTANTIATE_TEST_SUITE_P(Host, Conformance, testing::ValuesIn(host_ways()), name_of);
INSTANTIATE_TEST_SUITE_P(Gpu, Conformance, testing::ValuesIn(gpu_ways()), name_of);

TEST_P(Conformance, RequestFarLargerThanStagingArrivesByTheNamedPath) {
  End end(!leads, options, memory);
  const Report report = end.move("large", 4096);
  EXPECT_EQ(report.path, way.path);
  EXPECT_EQ(report.payload_bytes, 4096 * 4096);

  // Unequal sizes are refused before any channel hears of them.
  const SlotLists slots = end.pool.allocate(leads ? 100 : 101);
  EXPECT_TRUE(ends_with(end.start("unequal", slots), ErrorCode::kMismatch));
  end.pool.release(slots);
  end.move("afterwards", 100);
}

TEST_P(Conformance, ReshardedAndStreamedRequestsArriveWhole) {
  const bool nccl = way.transport == "nccl";
  for (int seed = 0; seed < (nccl ? 3 : 8); ++seed) {
    Random random(seed);
    Case drawn = draw_case(random, {.tp_size = nccl ? 2 : 3, .stages = nccl ? 1 : 2});
    drawn.prefill.memory.device = drawn.decode.memory.device = memory.device;
    SCOPED_TRACE(to_string(drawn));
    const std::string request = "request-" + std::to_string(seed);
    if (leads) {
      DecodeRanks(drawn, drawn.decode.ranks, request, options).check(way.path);
    } else {
      PrefillRanks(drawn, drawn.prefill.ranks, request, options).check();
    }
    partner->meet();
  }
}

TEST_P(Conformance, ChecksumsAndCompressionChangeNoByte) {
  options.checksum = leads;
  options.compression = leads ? "auto" : "on";
  End end(!leads, options, memory);
  const Report report = end.move("packed", 3000);
  EXPECT_NE(report.wire_bytes, report.payload_bytes);
  EXPECT_EQ(report.path, way.path == "mapped/gpu" ? "ucx/cuda_ipc" : way.path);
}

TEST_P(Conformance, ContextRanksServeFetchesAndAStreamThatEndsEarly) {
  leads ? take_from_context_ranks(way.path) : offer_from_context_ranks();
}

TEST_P(Conformance, TheSameArriveAsFp8) {
  options.convert = leads;
  leads ? take_from_context_ranks(way.path) : offer_from_context_ranks();
}

TEST_P(Conformance, TheSameArriveAsFp8CheckedAndCompressed) {
  options.convert = options.checksum = leads;
  options.compression = "on";
  leads ? take_from_context_ranks(way.path == "mapped/gpu" ? "ucx/cuda_ipc" : way.path)
        : offer_from_context_ranks();
}

TEST_P(Conformance, CancelsAtAnyMomentLeaveReusedPagesAlone) {
  End end(!leads, options, memory);
  end.move("connects", 16);
  Random random(1);
  for (int round = 0; round < 40 && !HasFailure(); ++round) {
    const SlotLists doomed_slots = end.pool.allocate(500);
    const SlotLists spared_slots = end.pool.allocate(100);
    const Transfer spared = end.start("spared " + std::to_string(round), spared_slots);
    const Transfer doomed = end.start_endless("doomed " + std::to_string(round), doomed_slots);
    partner->meet();
    const std::chrono::microseconds delay(random.between(0, 1500));
    if (random.percent(50) == leads) {
      std::this_thread::sleep_for(delay);
      doomed.cancel();
    }
    EXPECT_TRUE(ends_with(doomed, ErrorCode::kCancelled));
    end.settle(doomed, doomed_slots);
    EXPECT_TRUE(is_done(spared));
    end.settle(spared, spared_slots);
  }
  end.move("afterwards", 4000);
}

TEST_P(Conformance, ReceiverOutlivesItsSender) { lose_partner_in_flight(false); }

TEST_P(Conformance, SenderOutlivesItsReceiver) { lose_partner_in_flight(true); }

TEST_P(Conformance, FrozenSenderDelaysNoCancelAndIsWelcomeBack) {
  options.lease = way.on_gpu || rdma_path() != nullptr ? 3s : 1s;
  End end(!leads, options, memory);
  end.move("connects", 16);
  const SlotLists first = end.pool.allocate(2000);
  const SlotLists second = end.pool.allocate(2000);
  const Transfer cancelled = end.start_endless("cancelled", first);
  const Transfer lost = end.start_endless("lost", second);
  end.await_binding();
  partner->meet();
  if (leads) {
    partner->freeze();
    cancelled.cancel(true);
    EXPECT_EQ(cancelled.state(), State::kCancelled);
    EXPECT_EQ(lost.state(), State::kPending);
    EXPECT_TRUE(ends_with(lost, ErrorCode::kPeerLost));
  }
  end.settle(cancelled, first);
  end.settle(lost, second);
  if (leads) partner->thaw();
  partner->meet();
  end.move("afterwards", 4000);
}

class VirtualMemory : public Conformance {};

INSTANTIATE_TEST_SUITE_P(, VirtualMemory, testing::ValuesIn(gpu_ways()), name_of);

TEST_P(VirtualMemory, PoolOfManyMappingsArrivesByAStagedPath) {
  const std::string path = way.path == "mapped/gpu" ? "ucx/cuda_ipc" : way.path;
  if (leads) {
    End end(false, options, memory);
    EXPECT_EQ(end.move("first", 4000).path, path);
    EXPECT_EQ(end.move("remapped", 4000).path, path);
    return;
  }
  TestPool image(small_model(), {}, {.num_pages = 256});
  VirtualPool pool(image.cache().layout());
  Sender sender(pool.cache(), options);
  const SlotLists slots = image.allocate(4000);
  for (const char* const id : {"first", "remapped"}) {
    image.fill(id, slots);
    pool.remap_and_upload();
    EXPECT_TRUE(is_done(sender.send(id, views_of(slots), {.timeout = kPatience})));
  }
}

}  // namespace
}  // namespace kvferry::test
