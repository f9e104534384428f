#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

#include "kvferry/kvferry.h"
#include "net/address.h"

namespace kvferry::link {

/// The listening side takes this many ports in a row: for the coordinator, for the conversation,
/// and for the path on trial.
inline constexpr int kPorts = 3;

/// How one side finds the other.
struct Meeting {
  bool listens = false;
  /// The listening side's first port. Port 0 takes free ones.
  net::Address address;
  /// What stands for `address` on the dialling side's network.
  std::optional<net::Address> advertise;
  std::string token;
  bool insecure = false;
  std::string token_file = {};
};

/// The run cannot go on, through no fault of the path on trial.
class Abandoned : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The engine's message, less the id of a request that the operator never made.
std::string cause_of(const std::exception& error);

/// From now on, the first SIGINT or SIGTERM makes a Conversation's waits throw Abandoned.
void catch_stop_signals();
/// 0 if none has come.
int caught_signal();

/// Keeps the two sides in step, with the payloads of one-token requests. Both make the same calls
/// in the same order. Owned by the main thread.
class Conversation {
 public:
  explicit Conversation(Meeting meeting);

  bool listens() const { return meeting_.listens; }
  /// The listening side's first port, as the other dials it.
  net::Address address() const;
  /// For the node of the path on trial, of which there may be one at a time.
  Options trial_options() const { return options_for(2); }
  /// A number that this run has not used, and that the other side draws too.
  uint64_t next_request() { return requests_++; }

  /// The first exchange, which waits for the other side to come.
  std::string meet(const std::string& message, Seconds patience);
  /// Returns what the other side gave to the same call. Throws Abandoned.
  std::string exchange(const std::string& message, Seconds timeout);
  /// Returns when the transfer has ended, or after `limit`. Throws Abandoned.
  void await(const Transfer& transfer, Seconds limit = Seconds::max()) const;
  /// After the last exchange, so that neither side takes the other's end for a death.
  void part();

 private:
  Options options_for(int port_offset) const;
  /// Returns the message to the side that does not speak. Throws TransferError.
  std::string pass(bool speaks, const std::string& message, Seconds timeout);

  Meeting meeting_;
  std::optional<Coordinator> coordinator_;
  std::optional<Node> node_;
  /// One request that stays pending for the whole run: the engine tells of a lost peer only by
  /// failing a transfer that is bound to it.
  std::optional<Outgoing> offered_watch_;
  std::optional<Transfer> watch_;
  uint64_t requests_ = 0;
};

}  // namespace kvferry::link
