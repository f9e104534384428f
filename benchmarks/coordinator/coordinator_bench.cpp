// What the control plane costs: a coordinator under load, an idle node, and a lost peer.

#include <fmt/core.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <stdexcept>

#include "coordinator/query.h"
#include "crowd.h"
#include "fleet/cluster.h"

namespace kvferry::bench {
namespace {

using namespace std::chrono_literals;
using test::Clock;
using test::Duty;
using test::Event;
using test::Member;

constexpr int kNodes = 1000;
constexpr int kRounds = 5;

double percentile_ms(std::vector<Seconds> times, size_t percent) {
  std::ranges::sort(times);
  return times.at((times.size() - 1) * percent / 100).count() * 1e3;
}

void describe_machine() {
  std::ifstream processors("/proc/cpuinfo");
  std::string line;
  while (std::getline(processors, line) && !line.starts_with("model name")) continue;
  std::string load;
  std::ifstream("/proc/loadavg") >> load;
  fmt::print("{}, {} cores, load {} at the start\n",
             line.empty() ? "Unknown processor" : line.substr(line.find(": ") + 2),
             sysconf(_SC_NPROCESSORS_ONLN), load);
}

void allow_a_descriptor_per_node() {
  rlimit limit{};
  test::checked(getrlimit(RLIMIT_NOFILE, &limit), "reading the limit on descriptors");
  limit.rlim_cur = limit.rlim_max;
  test::checked(setrlimit(RLIMIT_NOFILE, &limit), "raising the limit on descriptors");
}

void require_all_done(const std::string& address, const std::string& token) {
  const auto all_done = [&] {
    const core::Status status = coordinator::query_status(address, {}, test::kPatience, token);
    return status.nodes.size() == kNodes && !status.requests.empty() &&
           std::ranges::all_of(status.requests,
                               [](const auto& row) { return row.state == "done"; });
  };
  if (!test::eventually(all_done)) throw std::runtime_error("the coordinator's table is wrong");
}

void measure_load(const std::string& token) {
  const test::Network network(1, test::Network::Kind::kLoopback);
  Member server({.duty = Duty::kCoordinator, .instance = {"coordinator"}, .token = token}, network,
                0);
  server.await(Event::Kind::kReady);
  const Clock::time_point dialled = Clock::now();
  Crowd crowd(network.address(0), token, kNodes);
  fmt::print("\n{} nodes, {}: joined in {:.2f} s, and the coordinator has {} MiB\n", kNodes,
             token.empty() ? "no token" : "TLS", Seconds(Clock::now() - dialled).count(),
             server.process().usage().resident_kib >> 10);
  fmt::print("in flight  hand-overs/s  p50 ms  p99 ms  coordinator us  nodes us     so far  MiB\n");

  size_t total = 0;
  for (int round = 0; round <= kRounds; ++round) {
    const size_t in_flight = round < kRounds ? 256 : 1;
    const Clock::time_point start = Clock::now();
    const Seconds server_before = server.process().usage().cpu_time;
    const Seconds own_before = test::usage_of(getpid()).cpu_time;
    const std::vector<Seconds> delays = crowd.run(round < kRounds ? 4s : 1s, in_flight);
    const auto count = static_cast<double>(delays.size());
    const double rate = count / Seconds(Clock::now() - start).count();
    const Seconds own = test::usage_of(getpid()).cpu_time - own_before;
    const test::Usage usage = server.process().usage();
    fmt::print("{:9} {:13.0f} {:7.2f} {:7.2f} {:15.1f} {:9.1f} {:10} {:4}\n", in_flight, rate,
               percentile_ms(delays, 50), percentile_ms(delays, 99),
               (usage.cpu_time - server_before).count() * 1e6 / count, own.count() * 1e6 / count,
               total += delays.size(), usage.resident_kib >> 10);
  }
  require_all_done(network.address(0), token);
}

void measure_idleness() {
  fmt::print("\nAn idle prefill node with 8 peers and a lease of 5 s, over 5 s:\n");
  for (const char* const transport : {"tcp", "ucx", "mapped"}) {
    test::Cluster cluster({{transport}, 5s});
    Member& prefill = cluster.add(Duty::kPrefill);
    for (int peer = 0; peer < 8; ++peer) cluster.transfer(prefill, cluster.add(Duty::kDecode));
    fmt::print("{:7} {:.3f}% of a core\n", transport, 100 * core_share(prefill.process(), 5s));
  }
}

/// From the signal to the end of a transfer that was under way, as the survivor's caller sees it.
Seconds time_to_notice(Duty victim_duty, bool freeze, Seconds lease) {
  test::Cluster cluster({{"tcp"}, lease});
  Member& prefill = cluster.add(Duty::kPrefill);
  Member& decode = cluster.add(Duty::kDecode);
  Member& victim = victim_duty == Duty::kPrefill ? prefill : decode;
  Member& survivor = victim_duty == Duty::kPrefill ? decode : prefill;
  const uint64_t request = cluster.start_held(prefill, decode);

  const Clock::time_point start = Clock::now();
  victim.process().signal(freeze ? SIGSTOP : SIGKILL);
  const Event end = survivor.await(Event::Kind::kEnded, request);
  if (end.code != ErrorCode::kPeerLost) throw std::runtime_error("wrong end: " + end.text.str());
  return Clock::now() - start;
}

void measure_noticing() {
  constexpr Seconds kLease = 1s;
  fmt::print("\nFrom a signal to the survivor's failure, over TCP, with a lease of 1 s:\n");
  for (const bool freeze : {false, true}) {
    std::vector<Seconds> times(freeze ? 6 : 20);
    for (size_t index = 0; index < times.size(); ++index) {
      times[index] =
          time_to_notice(index % 2 == 0 ? Duty::kPrefill : Duty::kDecode, freeze, kLease);
    }
    fmt::print("{} median {:.1f} ms, longest {:.1f} ms, of {}\n", freeze ? "SIGSTOP" : "SIGKILL",
               percentile_ms(times, 50), percentile_ms(times, 100), times.size());
  }
}

}  // namespace
}  // namespace kvferry::bench

int main(int count, char** arguments) {
  namespace bench = kvferry::bench;
  const std::string only = count == 2 ? arguments[1] : "";
  const auto wanted = [&](const char* section) { return count == 1 || only == section; };
  if (!wanted("load") && !wanted("tls") && !wanted("idle") && !wanted("loss")) {
    fmt::print(stderr, "usage: coordinator_bench [load|tls|idle|loss]\n");
    return 2;
  }
  try {
    bench::describe_machine();
    bench::allow_a_descriptor_per_node();
    if (wanted("load")) bench::measure_load("");
    if (wanted("tls")) bench::measure_load("benchmark");
    if (wanted("idle")) bench::measure_idleness();
    if (wanted("loss")) bench::measure_noticing();
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
