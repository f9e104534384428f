#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <deque>
#include <map>
#include <string>

#include "fleet/chaos.h"

namespace kvferry::test {

// The hosts of a chaos run. The first node of each side is never killed, so that its leaks add up.
inline constexpr int kPrefill0 = 0;
inline constexpr int kPrefill1 = 1;
inline constexpr int kDecode0 = 2;
inline constexpr int kDecode1 = 3;
inline constexpr int kNodes = 4;
inline constexpr int kCoordinator = 4;
inline constexpr int kHosts = 5;
using Hosts = std::bitset<kHosts>;

inline constexpr int kMostTokens = 96;
/// Pending transfers of one node.
inline constexpr int kWindow = 12;

/// Starts random requests on a fleet, follows them to their ends, and judges those.
class Traffic {
 public:
  Traffic(const ChaosSettings& settings, std::deque<Member>& members);

  int64_t started() const { return started_; }
  bool is_idle() const { return pending_.empty(); }

  /// Starts requests until `started` is `until`, or all windows are full.
  void start_some(int64_t until);
  /// Takes the members' events. Returns after the first few, or at the deadline.
  void listen(Clock::time_point deadline);
  /// Waits for every request to end. Throws if one outlives its deadline.
  void drain();
  /// Throws unless every pair of nodes can soon complete a transfer.
  void await_recovery();

  /// Until the next recovery, requests that need these hosts may fail.
  void excuse(Hosts hosts);
  /// The host's process has gone, and will report no more ends.
  void forget(int host);

  /// Prints the tally. Throws if too many requests failed that had no reason to.
  void conclude() const;

 private:
  struct Request {
    Hosts hosts;
    Hosts awaited;
    bool probe = false;
    bool cancelled = false;
    bool excused = false;
    std::optional<Event> failure = {};
  };

  Hosts hosts_of(int route) const;
  bool has_running_node(Hosts hosts) const;
  int routes() const { return settings_.tp_size == 1 ? 4 : 1; }
  Command plain_command();
  void start(Hosts hosts);
  void send(const Command& command, int host, Request& request);
  void on_end(int host, const Event& event);
  void settle();
  void judge(const Request& request);

  const ChaosSettings& settings_;
  std::deque<Member>& members_;
  std::map<uint64_t, Request> pending_;
  Hosts excused_;
  uint64_t last_request_ = 0;
  int64_t started_ = 0;

  int probes_failed_ = 0;
  int64_t undisturbed_ = 0;
  int64_t unexplained_ = 0;
  std::string last_failure_;
  std::map<std::string, int64_t> outcomes_;
  std::map<std::string, int64_t> paths_;
};

/// "3 of this, 5 of that"
std::string list_counts(const std::map<std::string, int64_t>& counts);

}  // namespace kvferry::test
