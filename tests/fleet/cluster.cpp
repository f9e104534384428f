#include "fleet/cluster.h"

#include <fmt/core.h>

#include <stdexcept>

namespace kvferry::test {
namespace {

constexpr int kMostMembers = 10;

}  // namespace

Cluster::Cluster(ClusterSettings settings)
    : settings_(std::move(settings)), network_(kMostMembers, Network::Kind::kLoopback) {
  if (!settings_.coordinators.empty()) return;
  settings_.coordinators = network_.address(0);
  add(Duty::kCoordinator);
}

Member& Cluster::add(Duty duty) {
  constexpr std::array kNames{"prefill", "decode", "coordinator"};
  const auto host = static_cast<int>(members_.size());
  const Setup setup{.duty = duty,
                    .instance = fmt::format("{}-{}", kNames[static_cast<size_t>(duty)], host),
                    .coordinators = settings_.coordinators,
                    .lease = settings_.lease,
                    .staging_bytes = 4 << 20,
                    .head_bytes = settings_.head_bytes};
  Member& member = members_.emplace_back(setup, network_, host, settings_.path);
  member.await(Event::Kind::kReady);
  return member;
}

uint64_t Cluster::start(Member& prefill, Member& decode) {
  const Command command{.request = new_request()};
  prefill.tell(command);
  decode.tell(command);
  return command.request;
}

uint64_t Cluster::start_held(Member& prefill, Member& decode) {
  const Command command{.request = new_request(), .hold = true};
  prefill.tell(command);
  decode.tell(command);
  decode.await(Event::Kind::kMidway, command.request);
  return command.request;
}

void Cluster::transfer(Member& prefill, Member& decode) {
  finish(prefill, decode, start(prefill, decode));
}

void finish(Member& prefill, Member& decode, uint64_t request) {
  prefill.tell({Command::Kind::kResume, request});
  for (Member* const member : {&decode, &prefill}) {
    const Event end = member->await(Event::Kind::kEnded, request);
    if (end.state != State::kDone) throw std::runtime_error(member->name() + ": " + end.text.str());
  }
}

double core_share(const Process& process, Seconds window) {
  const Clock::time_point start = Clock::now();
  const Seconds before = process.usage().cpu_time;
  pause_for(window);
  return (process.usage().cpu_time - before) / (Clock::now() - start);
}

}  // namespace kvferry::test
