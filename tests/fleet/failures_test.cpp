// Real processes that die, freeze and come back. A member checks every transfer's bytes by itself,
// and its whole pool at an audit. Bounds are loose: benchmarks/coordinator has the timings.

#include <gtest/gtest.h>

#include <cstdlib>
#include <set>
#include <utility>

#include "coordinator/query.h"
#include "fleet/cluster.h"
#include "support/gpu.h"

namespace kvferry::test {

void PrintTo(const Path& path, std::ostream* stream) { *stream << path.transport; }

namespace {

using namespace std::chrono_literals;

std::optional<ErrorCode> failure_of(Member& member, uint64_t request) {
  return member.await(Event::Kind::kEnded, request).code;
}

class OnEveryPath : public testing::TestWithParam<Path> {
 protected:
  void SetUp() override {
    if (GetParam().device.is_cuda()) {
      KVFERRY_SKIP_WITHOUT_GPU();
    }
  }

  /// A process takes a second or so to start on a GPU.
  static int cycles(int on_host) {
    const char* const asked = std::getenv("KVFERRY_TEST_CYCLES");
    return asked != nullptr ? std::stoi(asked) : GetParam().device.is_cuda() ? 6 : on_host;
  }
};

TEST_P(OnEveryPath, NodeRestartedOnItsPortIsANewPeerAndOthersNoticeNothing) {
  Cluster cluster({GetParam()});
  Member& prefill = cluster.add(Duty::kPrefill);
  Member& decode = cluster.add(Duty::kDecode);
  Member& mortal_prefill = cluster.add(Duty::kPrefill);
  Member& mortal_decode = cluster.add(Duty::kDecode);

  for (int cycle = 0; cycle < cycles(20); ++cycle) {
    const bool sender_dies = cycle % 2 == 0;
    Member& from = sender_dies ? mortal_prefill : prefill;
    Member& to = sender_dies ? decode : mortal_decode;
    Member& victim = sender_dies ? from : to;
    const uint64_t bystander = cluster.start_held(prefill, decode);
    const uint64_t doomed = cluster.start_held(from, to);

    victim.kill();
    victim.start();
    // Neither the lease nor the deadline comes within a test's patience.
    ASSERT_EQ(failure_of(sender_dies ? to : from, doomed), ErrorCode::kPeerLost);
    victim.tell({.request = doomed});
    ASSERT_EQ(failure_of(victim, doomed), ErrorCode::kDuplicate);
    cluster.transfer(from, to);
    finish(prefill, decode, bystander);
  }
  for (Member* const member : {&prefill, &decode, &mortal_prefill, &mortal_decode}) member->audit();
}

TEST_P(OnEveryPath, FrozenPeerIsLostAfterALeaseAndWelcomeWhenItThaws) {
  constexpr Seconds kLease = 600ms;
  Cluster cluster({GetParam(), kLease});
  Member& prefill = cluster.add(Duty::kPrefill);
  Member& decode = cluster.add(Duty::kDecode);

  for (const auto& [frozen, other] : {std::pair(&prefill, &decode), std::pair(&decode, &prefill)}) {
    const Clock::time_point start = Clock::now();
    const uint64_t request = cluster.start_held(prefill, decode);
    frozen->process().freeze();
    EXPECT_EQ(failure_of(*other, request), ErrorCode::kPeerLost);
    EXPECT_GT(Clock::now() - start, kLease / 2);
    EXPECT_LT(Clock::now() - start, kLease + 10s);
    other->audit();

    frozen->process().thaw();
    EXPECT_EQ(failure_of(*frozen, request), ErrorCode::kPeerLost);
    frozen->audit();
    // A request that meets the end of the old links may fail with them.
    EXPECT_TRUE(eventually([&] {
      const uint64_t next = cluster.start(prefill, decode);
      prefill.await(Event::Kind::kEnded, next);
      return decode.await(Event::Kind::kEnded, next).state == State::kDone;
    }));
  }
}

/// Moves held transfers on by one exchange of messages: `running` is frozen, then `frozen` thawed.
void take_turns(Member*& running, Member*& frozen) {
  running->process().freeze();
  frozen->process().thaw();
  std::swap(running, frozen);
  pause_for(20ms);
}

TEST_P(OnEveryPath, ReceiverCancelsWithoutItsFrozenSenderAndKeepsTheReusedPages) {
  Cluster cluster({GetParam()});
  Member& prefill = cluster.add(Duty::kPrefill);
  Member& decode = cluster.add(Duty::kDecode);
  Member& other_prefill = cluster.add(Duty::kPrefill);

  // After one turn the chunks have been granted; after three they are on their way. A receiver that
  // reads the sender's pool has them after one, and is done after three.
  const bool direct = GetParam().device.is_cuda() && GetParam().transport == "mapped";
  for (const int turns : direct ? std::vector{1} : std::vector{1, 3}) {
    const uint64_t request = cluster.start_held(prefill, decode);
    Member* running = &prefill;
    Member* frozen = &decode;
    decode.process().freeze();
    prefill.tell({Command::Kind::kResume, request});
    pause_for(20ms);
    for (int turn = 0; turn < turns; ++turn) take_turns(running, frozen);

    decode.tell({Command::Kind::kCancel, request});
    EXPECT_EQ(failure_of(decode, request), ErrorCode::kCancelled);
    cluster.transfer(other_prefill, decode);

    prefill.process().thaw();
    EXPECT_EQ(failure_of(prefill, request), ErrorCode::kCancelled);
    decode.audit();
    cluster.transfer(prefill, decode);
    decode.audit();
  }
}

constexpr double kMostIdleShare = 0.02;

TEST_P(OnEveryPath, NodeWithEightIdlePeersSleeps) {
  Cluster cluster({GetParam(), 5s});
  Member& prefill = cluster.add(Duty::kPrefill);
  Member* decode = nullptr;
  for (int peer = 0; peer < 8; ++peer)
    cluster.transfer(prefill, *(decode = &cluster.add(Duty::kDecode)));

  for (Member* const member : {&prefill, decode, &cluster.coordinator()}) {
    EXPECT_LT(core_share(member->process(), 250ms), kMostIdleShare) << member->name();
  }
  cluster.transfer(prefill, *decode);
}

TEST_P(OnEveryPath, WaitersOnAPausedPeerSleepAndThenAllFinish) {
  Cluster cluster({GetParam()});
  Member& prefill = cluster.add(Duty::kPrefill);
  Member& decode = cluster.add(Duty::kDecode);
  std::array<uint64_t, 16> requests{};
  for (uint64_t& request : requests) request = cluster.start_held(prefill, decode);

  Member* running = &prefill;
  Member* frozen = &decode;
  decode.process().freeze();
  for (const uint64_t request : requests) prefill.tell({Command::Kind::kResume, request});
  // In turn they wait for a chunk, for it to be fetched, and for the fetch or its confirmation.
  for (int turn = 0; turn < 3; ++turn) {
    take_turns(running, frozen);
    EXPECT_TRUE(
        eventually([&] { return core_share(running->process(), 200ms) < kMostIdleShare; }, 2s))
        << running->name() << " spins in turn " << turn;
  }
  frozen->process().thaw();
  for (const uint64_t request : requests) finish(prefill, decode, request);
  decode.audit();
}

// The GPU's figure is that of all its processes, so this needs a GPU to itself.
TEST_P(OnEveryPath, PeersThatComeAndGoLeaveNothingBehind) {
  // On a GPU, pools of 16 MiB: one that stays mapped in each cycle soon shows.
  Cluster cluster({.path = GetParam(), .head_bytes = GetParam().device.is_cuda() ? 1024 : 64});
  Member& prefill = cluster.add(Duty::kPrefill);
  Member& decode = cluster.add(Duty::kDecode);
  Member& passing_prefill = cluster.add(Duty::kPrefill);
  Member& passing_decode = cluster.add(Duty::kDecode);
  const auto churn = [&](int count) {
    for (int cycle = 0; cycle < count; ++cycle) {
      if (!passing_prefill.is_running()) passing_prefill.start();
      if (!passing_decode.is_running()) passing_decode.start();
      cluster.transfer(passing_prefill, decode);
      cluster.transfer(prefill, passing_decode);
      cycle % 2 == 0 ? passing_prefill.kill() : passing_prefill.close();
      cycle % 2 == 0 ? passing_decode.close() : passing_decode.kill();
    }
  };

  churn(8);  // TCP starts a thread with each of its first streams
  pause_for(100ms);
  const int64_t gpu_bytes = std::min(prefill.audit().gpu_bytes, decode.audit().gpu_bytes);
  const std::array before{std::pair(&prefill, prefill.process().usage()),
                          std::pair(&decode, decode.process().usage())};
  churn(cycles(12));

  for (const auto& entry : before) {
    Member& member = *entry.first;
    const Usage& first = entry.second;
    Usage last;
    int64_t last_gpu_bytes = 0;
    EXPECT_TRUE(eventually(
        [&] {
          last_gpu_bytes = member.audit().gpu_bytes;
          last = member.process().usage();
          return last.threads <= first.threads && last.descriptors <= first.descriptors &&
                 (last.resident_kib <= first.resident_kib + 4096 || kKeepsFreedMemory) &&
                 last_gpu_bytes <= gpu_bytes + (32 << 20);
        },
        10s))
        << member.name() << " went from " << first.resident_kib << " to " << last.resident_kib
        << " KiB, " << first.threads << " to " << last.threads << " threads, " << first.descriptors
        << " to " << last.descriptors << " descriptors; the GPU from " << gpu_bytes << " to "
        << last_gpu_bytes << " bytes";
  }
}

std::string name_of(const testing::TestParamInfo<Path>& info) { return info.param.transport; }

INSTANTIATE_TEST_SUITE_P(Host, OnEveryPath,
                         testing::Values(Path{"tcp"}, Path{"ucx"}, Path{"mapped"}), name_of);
INSTANTIATE_TEST_SUITE_P(Gpu, OnEveryPath,
                         testing::Values(Path{"ucx", Device::cuda()}, Path{"tcp", Device::cuda()},
                                         Path{"mapped", Device::cuda()}),
                         name_of);

TEST(GpuNccl, SenderKilledInALargeReceiveStopsNoOtherCommunicatorAndComesBack) {
  KVFERRY_SKIP_WITHOUT_GPU();
  constexpr int kLargeTokens = 512;  // 256 MiB
  Cluster cluster({.path = {"nccl", Device::cuda()}, .head_bytes = 32 << 10});
  Member& decode = cluster.add(Duty::kDecode);
  Member& prefill = cluster.add(Duty::kPrefill);
  Member& victim = cluster.add(Duty::kPrefill);
  const auto start_held = [&](Member& from, int tokens) {
    const Command command{.request = cluster.new_request(), .tokens = tokens, .hold = true};
    from.tell(command);
    decode.tell(command);
    decode.await(Event::Kind::kMidway, command.request);
    return command.request;
  };
  const uint64_t bystander = start_held(prefill, kLargeTokens / 2);
  const uint64_t doomed = start_held(victim, kLargeTokens);

  prefill.tell({Command::Kind::kResume, bystander});
  victim.tell({Command::Kind::kResume, doomed});
  pause_for(20ms);
  victim.kill();
  // NCCL may notice before the control link does.
  const std::optional<ErrorCode> code = failure_of(decode, doomed);
  EXPECT_TRUE(code == ErrorCode::kPeerLost || code == ErrorCode::kTransport);
  finish(prefill, decode, bystander);

  victim.start();
  cluster.transfer(victim, decode);
  decode.audit();
}

/// Such as "decode-2 receiving 3, prefill-1 sending 3", with each claim's count of pages.
std::string claims_of(const Cluster& cluster, uint64_t request) {
  std::set<std::string> claims;
  for (const core::RequestStatus& row :
       coordinator::query_status(cluster.address(), {request_name(request)}, kPatience).requests) {
    for (const core::ClaimStatus& claim : row.claims) {
      const size_t pages = claim.pages.empty() ? 0 : claim.pages.front().pages.size();
      claims.insert(claim.node_name + " " + claim.state + " " + std::to_string(pages));
    }
  }
  std::string list;
  for (const std::string& claim : claims) list += (list.empty() ? "" : ", ") + claim;
  return list;
}

TEST(CoordinatorThatDies, CostsPairedTransfersNothingAndLearnsTheOwnersAgain) {
  Cluster cluster;
  Member& prefill = cluster.add(Duty::kPrefill);
  Member& decode = cluster.add(Duty::kDecode);
  const uint64_t ends_without = cluster.start_held(prefill, decode);
  const uint64_t outlasts = cluster.start_held(prefill, decode);

  cluster.coordinator().kill();
  const uint64_t starts_without = cluster.start(prefill, decode);
  finish(prefill, decode, ends_without);
  cluster.coordinator().start();
  finish(prefill, decode, starts_without);

  const auto comes_to_show = [&](const std::string& claims) {
    eventually([&] { return claims_of(cluster, outlasts) == claims; });
    EXPECT_EQ(claims_of(cluster, outlasts), claims);
  };
  comes_to_show("decode-2 receiving 3, prefill-1 sending 3");
  finish(prefill, decode, outlasts);
  comes_to_show("decode-2 owned 3, prefill-1 released 0");
  prefill.audit();
  decode.audit();
}

TEST(CoordinatorThatFreezes, CostsPairedTransfersNothingHoweverLongItStays) {
  constexpr Seconds kLease = 1s;
  Cluster cluster({.lease = kLease});
  Member& prefill = cluster.add(Duty::kPrefill);
  Member& decode = cluster.add(Duty::kDecode);
  const uint64_t request = cluster.start_held(prefill, decode);

  cluster.coordinator().process().freeze();
  pause_for(1.3 * kLease);
  cluster.coordinator().process().thaw();
  cluster.transfer(prefill, decode);
  finish(prefill, decode, request);
}

}  // namespace
}  // namespace kvferry::test
