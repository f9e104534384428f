#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "fleet/chaos.h"
#include "support/random.h"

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
inline constexpr int kWindow = 15;

std::string instance_of(int host, const ChaosSettings& settings);
bool converts(int host, const ChaosSettings& settings);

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

  /// Prints the tally. Throws if too many requests failed that had no reason to, or none of some
  /// kind was done.
  void conclude() const;

 private:
  struct Request {
    int route = 0;
    /// Those whose faults it need not survive.
    Hosts needs;
    Hosts awaited = {};
    /// Those on which it may end by a cancel.
    Hosts cancelled = {};
    bool probe = false;
    bool excused = false;
    std::optional<Event> failure = {};
    bool unexplained = false;
    std::vector<const char*> kinds = {};

    bool standing = false;
    /// Commands by host, which wait until the holders in `unpublished` have published or gone.
    std::vector<std::pair<int, Command>> deferred = {};
    Hosts unpublished = {};
    Hosts dismissed = {};
  };

  Hosts hosts_of(int route) const;
  bool has_running_node(Hosts hosts) const;
  /// Those of hand-overs. The next is that of standing offers.
  int routes() const { return settings_.ranks() == 1 ? 4 : 1; }
  Command plain_command();
  void start(int route);
  void draw_holders(Random& random, uint64_t number, Request& request) const;
  void send(const Command& command, int host, Request& request);
  void follow_standing(uint64_t number, Request& request);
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
  std::map<std::string, int64_t> done_by_kind_;
};

/// "3 of this, 5 of that"
std::string list_counts(const std::map<std::string, int64_t>& counts);

}  // namespace kvferry::test
