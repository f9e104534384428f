#include "fleet/traffic.h"

#include <fmt/core.h>
#include <poll.h>

#include <algorithm>
#include <stdexcept>

namespace kvferry::test {
namespace {

constexpr int kCancelPercent = 30;
constexpr int kLeasesPerTimeout = 3;
constexpr int kEnoughForEveryKind = 2000;
/// Of `kWindow`.
constexpr int kStandingWindow = 3;
constexpr Hosts kPrefills{1U << kPrefill0 | 1U << kPrefill1};
constexpr Hosts kDecodes{1U << kDecode0 | 1U << kDecode1};
/// A multiple of every node's page size.
constexpr int kPageTokens = 16;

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

std::string instance_of(int host, const ChaosSettings& settings) {
  return fmt::format("{}-{}", kPrefills[host] ? "prefill" : "decode", host % 2 / settings.ranks());
}

bool converts(int host, const ChaosSettings& settings) {
  return settings.converts && instance_of(host, settings) == instance_of(kDecode1, settings);
}

Traffic::Traffic(const ChaosSettings& settings, std::deque<Member>& members)
    : settings_(settings), members_(members) {}

Hosts Traffic::hosts_of(int route) const {
  if (settings_.ranks() > 1 || route == routes()) return Hosts().set();
  return Hosts().set(kCoordinator).set(kPrefill0 + route / 2).set(kDecode0 + route % 2);
}

Command Traffic::plain_command() {
  return {.request = ++last_request_, .timeout = kLeasesPerTimeout * settings_.lease};
}

// Each route has a window of its own, so that a stalled node does not stop the others' traffic.
void Traffic::start_some(int64_t until) {
  for (bool any = true; any;) {
    any = false;
    for (int route = 0; route <= routes() && started_ < until; ++route) {
      const int window =
          route == routes() ? kStandingWindow : (kWindow - kStandingWindow) / std::min(routes(), 2);
      const auto on_route = [&](const auto& entry) { return entry.second.route == route; };
      if (std::ranges::count_if(pending_, on_route) >= window) continue;
      if (!has_running_node(hosts_of(route))) continue;
      start(route);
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

void Traffic::start(int route) {
  Random random(mix(settings_.seed) + ++started_);
  const Hosts hosts = hosts_of(route);
  Command common = plain_command();
  Request& request = pending_[common.request] = {.route = route, .needs = hosts};
  const auto draw_kind = [&](int percent, const char* kind) {
    const bool drawn = random.percent(percent);
    if (drawn) request.kinds.push_back(kind);
    return drawn;
  };
  common.tokens = random.between(1, kMostTokens - 1);
  if (random.percent(20)) common.skip_tokens = random.between(0, common.tokens - 1);
  common.paged = draw_kind(40, "with Pages");
  common.standing = request.standing = route == routes();
  if (draw_kind(35, common.standing ? "fetching a prefix" : "ending early"))
    common.spare_tokens = random.between(1, kMostTokens - common.tokens);
  if (common.standing) {
    draw_holders(random, common.request, request);
  } else if (draw_kind(40, "naming the sender")) {
    common.sender = instance_of(hosts[kPrefill0] ? kPrefill0 : kPrefill1, settings_);
  }
  if (hosts[kDecode1] && settings_.converts) request.kinds.push_back("converted");
  request.excused = (request.needs & excused_).any();

  Hosts cancellers;
  for (const bool cancelled = random.percent(kCancelPercent); cancelled && cancellers.none();) {
    cancellers = (common.standing ? kDecodes : hosts) & Hosts(random.between(0, (1 << kNodes) - 1));
  }
  // A taker's cancel is its own alone.
  if (cancellers.any()) request.cancelled |= common.standing ? cancellers : hosts;

  for (int host = 0; host < kNodes; ++host) {
    if (host == kPrefill0 || host == kDecode0)
      common.split_tokens = random.pick({1, 1, 2, 3}) * (common.paged ? kPageTokens : 1);
    if (!hosts[host]) continue;
    Command command = common;
    if (random.percent(30)) command.delay = draw_pause(random);
    if (random.percent(30)) command.layer_time = draw_pause(random);
    if (cancellers[host]) draw_cancel(random, command);
    if (common.standing && kDecodes[host]) {
      request.deferred.emplace_back(host, command);
      continue;
    }
    if (common.standing) command.timeout = kPatience;
    send(command, host, request);
  }
}

/// Both prefill nodes publish, and both decode nodes fetch. Mostly the fetches wait for one holder,
/// and must then survive whatever becomes of the other, unless the two are ranks of one instance.
void Traffic::draw_holders(Random& random, uint64_t number, Request& request) const {
  request.kinds.push_back("fetched");
  if (random.percent(25)) return;
  const int other = random.pick({kPrefill0, kPrefill1});
  if (settings_.ranks() == 1) request.needs.reset(other);
  request.unpublished = request.needs & kPrefills;
  if (random.percent(40)) return;
  request.deferred.emplace_back(
      other,
      Command{.kind = Command::Kind::kDismiss, .request = number, .delay = draw_pause(random)});
  if (settings_.ranks() == 1) return request.kinds.push_back("fetched beside a withdrawal");
  request.cancelled = kDecodes;
}

void Traffic::send(const Command& command, int host, Request& request) {
  if (!members_[host].is_running()) return;
  members_[host].tell(command);
  (command.kind == Command::Kind::kDismiss ? request.dismissed : request.awaited).set(host);
}

/// Offers stand until their takers have ended, and takers wait only while an instance holds one.
void Traffic::follow_standing(uint64_t number, Request& request) {
  if ((request.unpublished & request.awaited).any()) return;
  for (const auto& [host, command] : std::exchange(request.deferred, {}))
    send(command, host, request);
  const auto holders = static_cast<int>((request.awaited & kPrefills).count());
  if (holders >= settings_.ranks() && (request.awaited & kDecodes).any()) return;
  for (int host = 0; host < kNodes; ++host) {
    if (request.awaited[host] && !request.dismissed[host])
      send({Command::Kind::kDismiss, number}, host, request);
  }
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
    if (event.kind == Event::Kind::kMidway) pending_.at(event.request).unpublished.reset(host);
    if (event.kind == Event::Kind::kEnded) on_end(host, event);
  }
  settle();
}

void Traffic::on_end(int host, const Event& event) {
  Request& request = pending_.at(event.request);
  request.awaited.reset(host);
  const bool holder = request.standing && kPrefills[host];
  if (event.state == State::kDone) {
    if (holder) throw std::runtime_error(members_[host].name() + ": a standing offer is done");
    if (host >= kDecode0 && !event.text.str().empty()) ++paths_[event.text.str()];
    return;
  }
  last_failure_ = members_[host].name() + ": " + event.text.str();
  if (!comes_of_faults(*event.code)) {
    throw std::runtime_error(fmt::format("{} ({})", last_failure_, to_string(*event.code)));
  }
  const bool cancelled = event.code == ErrorCode::kCancelled;
  if (holder && (!request.needs[host] || (cancelled && request.dismissed[host]))) return;
  if (!request.failure) request.failure = event;
  const bool withdrawn = (request.dismissed & request.needs & kPrefills).any();
  if (request.cancelled[host] && (cancelled || withdrawn)) return;
  request.unexplained = true;
  if (settings_.verbose && !request.excused) fmt::print("  unexplained: {}\n", last_failure_);
}

void Traffic::settle() {
  for (auto& [number, request] : pending_) {
    if (request.standing) follow_standing(number, request);
  }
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
  for (const char* const kind : request.kinds) done_by_kind_[kind] += failure ? 0 : 1;
  if (request.excused) return;
  ++undisturbed_;
  unexplained_ += request.unexplained ? 1 : 0;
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
      Request& request =
          pending_[command.request] = {.route = route, .needs = hosts_of(route), .probe = true};
      for (int host = 0; host < kNodes; ++host) {
        if (request.needs[host]) send(command, host, request);
      }
    }
    drain();
  } while (probes_failed_ > 0);
  excused_.reset();
}

void Traffic::excuse(Hosts hosts) {
  excused_ |= hosts;
  for (auto& [number, request] : pending_) request.excused |= (request.needs & hosts).any();
}

void Traffic::forget(int host) {
  for (auto& [number, request] : pending_) {
    if ((request.awaited & request.needs)[host] && !request.failure)
      request.failure = {.code = ErrorCode::kPeerLost};
    request.awaited.reset(host);
  }
}

void Traffic::conclude() const {
  fmt::print("ends:   {}\ndone:   {}\npaths:  {}\n", list_counts(outcomes_),
             list_counts(done_by_kind_), list_counts(paths_));
  fmt::print("{} of the {} transfers that no fault touched failed without a cancel\n", unexplained_,
             undisturbed_);
  // A busy machine may keep a process waiting for a whole lease, which costs all that is pending.
  if (unexplained_ > 3 * kWindow + undisturbed_ / 100) {
    throw std::runtime_error("faults spread to transfers that they should not touch");
  }
  for (const auto& [kind, count] : done_by_kind_) {
    if (count == 0 && started_ >= kEnoughForEveryKind)
      throw std::runtime_error("none was done of those " + kind);
  }
}

}  // namespace kvferry::test
