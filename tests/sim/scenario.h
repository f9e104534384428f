#pragma once

#include <fmt/core.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/protocol/node_machine.h"
#include "support/cases.h"

// What one seed stands for: a fleet, its requests and what goes wrong.

namespace kvferry::sim {

using namespace std::chrono_literals;
using core::Duration;
using core::Role;
using test::Random;

inline constexpr Duration kLease = 40ms;
/// The longest that a message, a copy or a read takes when nothing is wrong.
inline constexpr Duration kStep = 500us;
inline constexpr Duration kSlowWork = 6ms;

/// By then, every holder that is well has published.
inline constexpr Duration kTakersLag = 18ms;

inline constexpr int kMostLayers = 3;
inline constexpr int kMostParts = 2;
inline constexpr int kMostHeads = 3;

/// A promise that the machines have broken.
struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

#define KVFERRY_INSIST(condition, ...) \
  ((condition) ? void() : throw ::kvferry::sim::Violation(fmt::format(__VA_ARGS__)))

inline Duration up_to(Random& random, Duration most) {
  return Duration(random.between(0, static_cast<int>(most.count())));
}

/// Chances in percent, for the whole run.
struct Weather {
  int lost = 0;
  int repeated = 0;
  int overtaken = 0;
  /// Outlives its connection, and reaches whichever process then has the address.
  int stray = 0;
  /// A chunk is never announced, or never read to its end.
  int stuck = 0;
  /// A sender is told that a chunk has failed, yet the receiver reads it later.
  int given_up = 0;
  int failed_copy = 0;
  /// A copy or a read takes many times as long as usual.
  int slow = 0;
  /// A channel of any transport but the last reports a fault, on opening or for a chunk.
  int faulty = 0;

  bool harmless() const {
    return lost + repeated + overtaken + stray + stuck + given_up + failed_copy == 0;
  }
};

/// What one transport offers. Only the last of a scenario's is sure to work.
struct Transport {
  std::string name;
  core::ByStaging<bool> offers{};
  /// Such a path looks fine, and nothing crosses it.
  core::ByStaging<bool> dead{};
  bool takes_pages = false;
};

/// A rank and its address, which outlive the processes that serve them.
struct Station {
  int instance = 0;
  test::Rank rank;
  /// But for the identity, which each process draws.
  core::NodeConfig config;
  /// Its shard's groups, as positions in the model.
  std::vector<int> groups;
  /// The heads that it holds, by how many there are in all.
  std::array<std::vector<int>, kMostHeads + 1> heads = {};

  Role role() const { return config.hello.shard.role; }
};

/// What must become of a request, beyond what always holds.
enum class Promise : uint8_t {
  kDone,     ///< Done on every rank.
  kOneWins,  ///< Done on one instance of each side, and refused on the rival.
  kPrompt,   ///< No rank waits for its deadline.
  kNone,
};

struct Request {
  std::string id;
  Duration start{};
  Duration timeout{};
  /// The instances that take part, and on which side.
  std::map<int, Role> instances;
  std::vector<test::Tokens> tokens;  // by group
  std::vector<test::Portion> pushes;
  bool adopts_count = false;
  bool payload_later = false;
  bool finishes = false;
  bool names_sender = false;
  /// Its senders publish it, and all its receivers fetch.
  bool standing = false;
  /// Its receivers give `min_tokens`.
  bool open_ended = false;
  /// Tokens past its end: a standing offer has them, and otherwise the receivers have slots for
  /// them.
  int extra_tokens = 0;
  Promise promise = Promise::kDone;
};

struct Fault {
  enum class Kind : uint8_t {
    kKill,       ///< Its connections close. It restarts after `length`.
    kPowerLoss,  ///< The same, but they only fall silent.
    kClose,      ///< It closes in good order, and restarts after `length`.
    kPause,
    kPartition,
    kCancel,
    kExtend,
    kWrongPair,  ///< The coordinator proposes an offer of any request.
  };

  Kind kind{};
  Duration start{};
  Duration length{};
  /// Empty for the coordinator.
  std::optional<int> station;
  int request = 0;
};

struct Scenario {
  /// Its groups and their parts are sorted by name, and a group's parts are in the same layers.
  test::Model model;
  std::vector<Transport> transports;
  std::vector<Station> stations;
  std::vector<Request> requests;
  std::vector<Fault> faults;
  Weather weather;
  bool checksum = false;
  /// Some instances hold FP8.
  bool converts = false;
  /// Messages go through the wire format.
  bool framed = false;
  /// The chance in percent that a node takes further events before its actions are carried out.
  int batching = 0;
  /// The coordinator may forget the receivers before an unneeded replica hears of them.
  bool forgetful = false;

  Role role_in(int station, int request) const {
    return requests[request].instances.at(stations[station].instance);
  }
  bool takes_part(int station, int request) const;
  /// Whether the token falls to that station's `cp_rank`.
  bool holds(int station, int request, int token) const;
};

Scenario draw_scenario(Random& random);

}  // namespace kvferry::sim
