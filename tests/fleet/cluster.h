#pragma once

#include <deque>
#include <string>

#include "fleet/member.h"

namespace kvferry::test {

struct ClusterSettings {
  Path path = {};
  /// Longer than any test, so that only those that ask for it see a lease run out.
  Seconds lease{120};
  int64_t head_bytes = 64;
  /// Someone else's. Left empty, the cluster starts one.
  std::string coordinators = {};
};

/// Processes on loopback, for a scripted scenario. Calls throw std::runtime_error where things do
/// not go as they say.
class Cluster {
 public:
  explicit Cluster(ClusterSettings settings = {});

  const std::string& address() const { return settings_.coordinators; }
  Member& coordinator() { return members_.front(); }
  Member& add(Duty duty);

  uint64_t new_request() { return ++last_request_; }
  /// Returns the request's number at once.
  uint64_t start(Member& prefill, Member& decode);
  /// Returns when the first layer has arrived. The others wait for Command::Kind::kResume.
  uint64_t start_held(Member& prefill, Member& decode);
  /// Returns when a new request is done on both sides.
  void transfer(Member& prefill, Member& decode);

 private:
  ClusterSettings settings_;
  Network network_;
  std::deque<Member> members_;
  uint64_t last_request_ = 0;
};

/// Lets a request go on if it is held, and returns when it is done on both sides.
void finish(Member& prefill, Member& decode, uint64_t request);

/// The share of one core that a process takes over the next `window`.
double core_share(const Process& process, Seconds window);

}  // namespace kvferry::test
