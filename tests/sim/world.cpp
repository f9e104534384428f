#include "sim/world.h"

#include <fmt/core.h>

#include <algorithm>

namespace kvferry::sim {
namespace {

/// Past every deadline, extension, pause and lease of any scenario.
constexpr Duration kHorizon = 60 * kLease;

}  // namespace

World::World(uint64_t seed, Tally& tally, bool tracing)
    : random_(seed),
      scenario_(draw_scenario(random_)),
      network_(scenario_, random_, tracing),
      tally_(tally),
      current_(scenario_.stations.size()),
      strays_(scenario_.stations.size()),
      takers_(scenario_.requests.size()),
      done_(scenario_.requests.size(), std::vector<bool>(scenario_.stations.size())) {}

void World::run() {
  coordinators_.emplace_back(network_);
  for (int station = 0; station < std::ssize(current_); ++station) {
    spawn(station);
    for (int request = 0; request < std::ssize(scenario_.requests); ++request) {
      if (!scenario_.takes_part(station, request)) continue;
      Duration lag = up_to(random_, random_.pick<Duration>({1ms, 1ms, 4ms, 15ms}));
      if (scenario_.requests[request].standing &&
          scenario_.role_in(station, request) == Role::kReceiver) {
        ++takers_[request];
        lag += kTakersLag;
      }
      script(scenario_.requests[request].start + lag, [this, station, request] {
        call(station, [request](Process& process) { process.start(request); });
      });
    }
  }
  for (const Fault& fault : scenario_.faults)
    script(fault.start, [this, &fault] { inflict(fault); });

  while (!quiet()) {
    KVFERRY_INSIST(network_.now() < kHorizon, "a page, a staging slot or a claim is held for good");
    network_.step();
  }
  for (int request = 0; request < std::ssize(scenario_.requests); ++request) check_promise(request);
}

bool World::quiet() const {
  return scripted_ == 0 && coordinators_.back().idle() &&
         std::all_of(current_.begin(), current_.end(),
                     [](const Process* process) { return process->idle(); });
}

void World::script(Duration delay, Network::Task task) {
  ++scripted_;
  network_.after(delay, nullptr, [this, task = std::move(task)] {
    --scripted_;
    task();
  });
}

void World::call(int station, const std::function<void(Process&)>& task) {
  Process& process = process_at(station);
  if (!process.alive) return;
  if (process.paused_until <= network_.now()) return task(process);
  script(process.paused_until - network_.now(), [this, station, task] { call(station, task); });
}

void World::haunt(int station) {
  for (const Stray& old : strays_[station]) {
    if (old.addressee->alive || random_.percent(50)) continue;
    network_.after({}, nullptr, [this, station, task = old.task] { call(station, task); });
  }
}

void World::stray(const Process& addressee, const std::function<void(Process&)>& task) {
  const int station = addressee.station();
  strays_[station].push_back({&addressee, task});
  network_.after(up_to(random_, random_.pick({kLease / 4, kLease})), nullptr,
                 [this, station, task] { call(station, task); });
}

void World::spawn(int station) { current_[station] = &processes_.emplace_back(*this, station); }

/// A caller that comes back tries its requests again, against the advice to take new ids. So its
/// claims have the same numbers and the same ids as the last process's.
void World::restart(int station) {
  spawn(station);
  for (int request = 0; request < std::ssize(scenario_.requests); ++request) {
    if (!scenario_.takes_part(station, request) || random_.percent(25)) continue;
    script(up_to(random_, random_.pick({1ms, 10ms})), [this, station, request] {
      call(station, [request](Process& process) { process.start(request); });
    });
  }
}

void World::on_closed(Process& process, Duration pause) {
  network_.kill(process, true);
  process.lose_memory();
  script(pause, [this, station = process.station()] { restart(station); });
}

void World::inflict(const Fault& fault) {
  Host& host = fault.station ? static_cast<Host&>(process_at(*fault.station)) : coordinator();
  if (!host.alive) return;
  const Duration end = network_.now() + fault.length;
  switch (fault.kind) {
    case Fault::Kind::kKill:
    case Fault::Kind::kPowerLoss:
      network_.kill(host, fault.kind == Fault::Kind::kKill);
      if (fault.station) process_at(*fault.station).lose_memory();
      return script(fault.length, [this, &fault] {
        fault.station ? restart(*fault.station) : void(coordinators_.emplace_back(network_));
      });
    case Fault::Kind::kClose:
      return call(*fault.station,
                  [&fault](Process& process) { process.close(fault.length / 8, fault.length); });
    case Fault::Kind::kPause:
      if (host.paused_until > network_.now()) return;
      network_.trace(host, "pauses");
      host.paused_until = end;
      host.time_paused += fault.length;
      return;
    case Fault::Kind::kPartition:
      network_.trace(host, "is cut off");
      host.cut_off_until = std::max(host.cut_off_until, end);
      return;
    case Fault::Kind::kCancel:
      return call(*fault.station, [&](Process& process) { process.cancel(fault.request); });
    case Fault::Kind::kExtend:
      return call(*fault.station,
                  [&](Process& process) { process.extend(fault.request, fault.length); });
    case Fault::Kind::kWrongPair:
      return call(*fault.station, [this](Process& process) {
        const int station = random_.between(0, static_cast<int>(current_.size()) - 1);
        process.pair_blindly(process_at(station));
      });
  }
}

void World::withdraw(int request) {
  for (int station = 0; station < std::ssize(current_); ++station) {
    if (!scenario_.takes_part(station, request) ||
        scenario_.role_in(station, request) != Role::kSender)
      continue;
    script({}, [this, station, request] {
      call(station, [request](Process& process) { process.cancel(request); });
    });
  }
}

void World::on_end(int station, int request, const core::action::End& end) {
  const int code = end.failure ? core::number(end.failure->code) : 0;
  ++tally_.ends.at(code);
  if (!end.failure && end.report.path.ends_with("/pool")) ++tally_.done_directly;
  if (!end.failure && end.report.path.find("t0") != std::string::npos &&
      end.report.path.find("last") != std::string::npos)
    ++tally_.done_after_fallback;
  tally_.digest = test::mix(tally_.digest + network_.now().count()) + code;
  if (scenario_.requests[request].standing) {
    if (scenario_.role_in(station, request) == Role::kSender) {
      KVFERRY_INSIST(end.failure, "a standing offer was done");
      return;
    }
    if (--takers_[request] == 0) withdraw(request);
  }
  if (!end.failure) {
    done_[request][station] = true;
    return;
  }

  bool allowed = true;
  switch (scenario_.requests[request].promise) {
    case Promise::kDone:
      // A sender that never had a receiver is an unneeded replica, or else that receiver fails too.
      allowed = scenario_.forgetful && end.failure->code == ErrorCode::kTimeout &&
                end.failure->message.find("no receiver came") != std::string::npos &&
                scenario_.role_in(station, request) == Role::kSender;
      break;
    case Promise::kOneWins: allowed = end.failure->code == ErrorCode::kDuplicate; break;
    case Promise::kPrompt: allowed = end.failure->code == ErrorCode::kCancelled; break;
    case Promise::kNone: break;
  }
  KVFERRY_INSIST(allowed, "{} failed {} for no good cause: {}", process_at(station).name,
                 scenario_.requests[request].id, end.failure->message);
}

void World::check_promise(int request) const {
  const Request& wish = scenario_.requests[request];
  if (wish.promise != Promise::kDone && wish.promise != Promise::kOneWins) return;
  std::array<int, 2> winners{};  // by role
  for (const auto& [instance, role] : wish.instances) {
    int ranks = 0;
    int done = 0;
    for (int station = 0; station < std::ssize(current_); ++station) {
      if (scenario_.stations[station].instance != instance) continue;
      ++ranks;
      done += done_[request][station] ? 1 : 0;
    }
    KVFERRY_INSIST(done == 0 || done == ranks || (scenario_.forgetful && role == Role::kSender),
                   "{} is done on {} of {} ranks", wish.id, done, ranks);
    KVFERRY_INSIST(!wish.standing || role == Role::kSender || done > 0, "a taker never got {}",
                   wish.id);
    winners.at(core::number(role)) += done > 0 ? 1 : 0;
  }
  KVFERRY_INSIST(wish.standing || (winners[0] == 1 && winners[1] == 1),
                 "{} is done on {} sending and {} receiving instances", wish.id, winners[0],
                 winners[1]);
}

}  // namespace kvferry::sim
