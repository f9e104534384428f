#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

#include "sim/coordinator_host.h"
#include "sim/network.h"
#include "sim/process.h"

namespace kvferry::sim {

/// How transfers ended, over any number of runs.
struct Tally {
  /// By ErrorCode; 0 is done.
  std::array<int64_t, 12> ends{};
  int64_t done_directly = 0;
  int64_t done_after_fallback = 0;
  int64_t buffers_taken_back = 0;
  int64_t crossed_dials = 0;
  int64_t carried_in_pages = 0;
  int64_t early_binds = 0;
  int64_t done_after_a_move = 0;
  int64_t ended_early = 0;
  /// Changes with the time and the kind of every end.
  uint64_t digest = 0;
};

/// One run, which depends on its seed alone.
class World {
 public:
  World(uint64_t seed, Tally& tally, bool tracing);

  /// Runs until all is quiet. Throws Violation at the first broken promise.
  void run();

  const Scenario& scenario() const { return scenario_; }
  Tally& tally() { return tally_; }
  Network& network() { return network_; }
  Random& random() { return random_; }
  /// The latest, which may be dead.
  CoordinatorHost& coordinator() { return coordinators_.back(); }
  Process& process_at(int station) { return *current_.at(station); }

  /// Much later, runs a task in whichever process then has the addressee's address.
  void stray(const Process& addressee, const std::function<void(Process&)>& task);
  /// Repeats strays that were meant for a process's predecessors, at a moment that suits them.
  void haunt(int station);
  /// The process exits, and another starts after `pause`.
  void on_closed(Process& process, Duration pause);
  void on_end(int station, int request, const core::action::End& end);

 private:
  /// The run lasts until every such task has run.
  void script(Duration delay, Network::Task task);
  void call(int station, const std::function<void(Process&)>& task);
  void spawn(int station);
  void restart(int station);
  void inflict(const Fault& fault);
  void withdraw(int request);
  bool quiet() const;
  void check_promise(int request) const;

  Random random_;
  Scenario scenario_;
  Network network_;
  Tally& tally_;
  std::deque<CoordinatorHost> coordinators_;
  std::deque<Process> processes_;
  std::vector<Process*> current_;  // by station
  struct Stray {
    const Process* addressee = nullptr;
    std::function<void(Process&)> task;
  };
  std::vector<std::vector<Stray>> strays_;  // by station
  int scripted_ = 0;
  std::vector<int> takers_;  // by request, the fetches that have yet to end
  /// By request and station: whether it ended as done.
  std::vector<std::vector<bool>> done_;
};

}  // namespace kvferry::sim
