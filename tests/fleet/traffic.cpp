#include "fleet/traffic.h"

#include <fmt/core.h>
#include <poll.h>

#include <algorithm>
#include <stdexcept>

#include "support/random.h"

namespace kvferry::test {
namespace {

constexpr int kCancelPercent = 30;
constexpr int kLeasesPerTimeout = 3;

/// From none to 8 ms, which is from before a pairing to after its end, with short ones as likely.
Seconds draw_pause(Random& random) {
  return std::chrono::microseconds(random.between(0, 1 << random.between(5, 13)));
}

void draw_cancel(Random& random, Command& command) {
  command.cancel = random.pick({Cancel::kInstead, Cancel::kAfterDelay, Cancel::kAfterDelay,
                                Cancel::kAtLayer, Cancel::kAtLayer});
  command.cancel_delay = draw_pause(random);
  command.cancel_layer = random.between(0, kLayers - 1);
  if (command.cancel == Cancel::kAtLayer) command.layer_time = draw_pause(random);
}

bool comes_of_faults(ErrorCode code) {
  return code == ErrorCode::kCancelled || code == ErrorCode::kTimeout ||
         code == ErrorCode::kPeerLost || code == ErrorCode::kUnreachable;
}

}  // namespace

std::string list_counts(const std::map<std::string, int64_t>& counts) {
  std::string list;
  for (const auto& [name, count] : counts) {
    list += fmt::format("{}{} {}", list.empty() ? "" : ", ", count, name);
  }
  return list;
}

Traffic::Traffic(const ChaosSettings& settings, std::deque<Member>& members)
    : settings_(settings), members_(members) {}

Hosts Traffic::hosts_of(int route) const {
  if (settings_.tp_size > 1) return Hosts().set();
  return Hosts().set(kCoordinator).set(kPrefill0 + route / 2).set(kDecode0 + route % 2);
}

Command Traffic::plain_command() {
  return {.request = ++last_request_, .timeout = kLeasesPerTimeout * settings_.lease};
}

// Each route has a window of its own, so that a stalled node does not stop the others' traffic.
void Traffic::start_some(int64_t until) {
  for (bool any = true; any;) {
    any = false;
    for (int route = 0; route < routes() && started_ < until; ++route) {
      const Hosts hosts = hosts_of(route);
      const auto on_route = [&](const auto& entry) { return entry.second.hosts == hosts; };
      if (std::ranges::count_if(pending_, on_route) >= kWindow / std::min(routes(), 2)) continue;
      if (!has_running_node(hosts)) continue;
      start(hosts);
      any = true;
    }
  }
}

bool Traffic::has_running_node(Hosts hosts) const {
  for (int host = 0; host < kNodes; ++host) {
    if (hosts[host] && members_[host].is_running()) return true;
  }
  return false;
}

void Traffic::start(Hosts hosts) {
  Random random(mix(settings_.seed) + ++started_);
  Command common = plain_command();
  common.tokens = random.between(1, kMostTokens);
  if (random.percent(20)) common.skip_tokens = random.between(0, common.tokens - 1);
  Request& request = pending_[common.request] = {.hosts = hosts,
                                                 .cancelled = random.percent(kCancelPercent),
                                                 .excused = (hosts & excused_).any()};
  Hosts cancellers;
  while (request.cancelled && cancellers.none()) {
    cancellers = hosts & Hosts(random.between(0, (1 << kNodes) - 1));
  }
  for (int host = 0; host < kNodes; ++host) {
    if (!hosts[host]) continue;
    Command command = common;
    if (random.percent(30)) command.delay = draw_pause(random);
    if (random.percent(30)) command.layer_time = draw_pause(random);
    if (cancellers[host]) draw_cancel(random, command);
    send(command, host, request);
  }
}

void Traffic::send(const Command& command, int host, Request& request) {
  if (!members_[host].is_running()) return;
  members_[host].tell(command);
  request.awaited.set(host);
}

void Traffic::listen(Clock::time_point deadline) {
  settle();
  std::array<pollfd, kHosts> sockets{};
  for (int host = 0; host < kHosts; ++host) sockets[host] = {members_[host].socket(), POLLIN, 0};
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  checked(poll(sockets.data(), sockets.size(), std::max<int>(left.count(), 0)), "waiting");
  for (int host = 0; host < kHosts; ++host) {
    if (sockets[host].revents == 0) continue;
    const Event event = members_[host].read();
    if (event.kind == Event::Kind::kEnded) on_end(host, event);
  }
  settle();
}

void Traffic::on_end(int host, const Event& event) {
  Request& request = pending_.at(event.request);
  request.awaited.reset(host);
  if (event.state == State::kDone) {
    if (host >= kDecode0) ++paths_[event.text.str()];
    return;
  }
  last_failure_ = members_[host].name() + ": " + event.text.str();
  if (!comes_of_faults(*event.code)) {
    throw std::runtime_error(fmt::format("{} ({})", last_failure_, to_string(*event.code)));
  }
  if (!request.failure) request.failure = event;
}

void Traffic::settle() {
  std::erase_if(pending_, [this](const auto& entry) {
    if (entry.second.awaited.any()) return false;
    judge(entry.second);
    return true;
  });
}

void Traffic::judge(const Request& request) {
  const std::optional<Event>& failure = request.failure;
  if (request.probe) {
    probes_failed_ += failure ? 1 : 0;
    return;
  }
  ++outcomes_[failure ? std::string(to_string(*failure->code)) : "done"];
  if (request.excused) return;
  ++undisturbed_;
  if (!failure || (request.cancelled && failure->code == ErrorCode::kCancelled)) return;
  ++unexplained_;
  if (settings_.verbose) fmt::print("  unexplained: {}\n", failure->text.str());
}

void Traffic::drain() {
  const Clock::time_point deadline = in(kLeasesPerTimeout * settings_.lease + kPatience);
  for (settle(); !is_idle(); listen(deadline)) {
    if (Clock::now() < deadline) continue;
    const auto& [number, request] = *pending_.begin();
    int host = 0;
    while (!request.awaited[host]) ++host;
    throw std::runtime_error(
        fmt::format("{} hangs on {}", request_name(number), members_[host].name()));
  }
}

void Traffic::await_recovery() {
  const Clock::time_point deadline = in(kPatience);
  do {
    if (Clock::now() > deadline) throw std::runtime_error("no recovery; " + last_failure_);
    probes_failed_ = 0;
    for (int route = 0; route < routes(); ++route) {
      const Command command = plain_command();
      Request& request = pending_[command.request] = {.hosts = hosts_of(route), .probe = true};
      for (int host = 0; host < kNodes; ++host) {
        if (request.hosts[host]) send(command, host, request);
      }
    }
    drain();
  } while (probes_failed_ > 0);
  excused_.reset();
}

void Traffic::excuse(Hosts hosts) {
  excused_ |= hosts;
  for (auto& [number, request] : pending_) request.excused |= (request.hosts & hosts).any();
}

void Traffic::forget(int host) {
  for (auto& [number, request] : pending_) {
    if (request.awaited[host] && !request.failure) request.failure = {.code = ErrorCode::kPeerLost};
    request.awaited.reset(host);
  }
}

void Traffic::conclude() const {
  fmt::print("ends:   {}\npaths:  {}\n", list_counts(outcomes_), list_counts(paths_));
  fmt::print("{} of the {} transfers that no fault touched failed without a cancel\n", unexplained_,
             undisturbed_);
  // A busy machine may keep a process waiting for a whole lease, which costs all that is pending.
  if (unexplained_ > 4 * kWindow + undisturbed_ / 100) {
    throw std::runtime_error("faults spread to transfers that they should not touch");
  }
}

}  // namespace kvferry::test
