#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "fleet/commands.h"
#include "fleet/network.h"
#include "fleet/process.h"

namespace kvferry::test {

/// How long a test waits for what ought to take a moment.
inline constexpr Seconds kPatience{30};

/// How the nodes of a fleet are to move their bytes.
struct Path {
  std::string transport = "ucx";
  Device device = Device::host();
};

/// A place in a fleet, and the fleet_member process that holds it at present.
///
/// Calls throw std::runtime_error if the process fails a check, ends unasked or does not answer.
class Member {
 public:
  /// Fills in the address, the transport and the device, and starts the first process.
  Member(const Setup& setup, const Network& network, int host, const Path& path = {});

  const std::string& name() const { return name_; }
  bool is_running() const { return process_.has_value(); }
  Process& process() { return *process_; }
  int socket() const { return socket_.get(); }

  /// A new process, with a new pool, on the same port. Commands may follow at once.
  void start();
  void kill();
  /// Waits for it to close its node and exit.
  void close(Seconds drain = {});

  void tell(const Command& command) const;
  /// Blocks unless `socket` is readable.
  Event read();
  /// Keeps other events for later calls.
  Event await(Event::Kind kind, uint64_t request = 0);
  /// Has it compare its whole pool, and check that no slot is claimed.
  Event audit();

 private:
  Setup setup_;
  Launch launch_;
  std::string name_;
  Descriptor socket_;
  std::optional<Process> process_;
  std::deque<Event> unclaimed_;
};

/// Whether `condition` comes to hold within `patience`.
bool eventually(const std::function<bool()>& condition, Seconds patience = kPatience);

}  // namespace kvferry::test
