#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <optional>
#include <system_error>

#include "base/log.h"
#include "base/require.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "coordinator/election.h"
#include "coordinator/server.h"
#include "net/link.h"

namespace kvferry::cli {
namespace {

/// SIGINT and SIGTERM. Made before any thread starts, so that all inherit the mask and only `await`
/// sees them.
class StopSignals {
 public:
  StopSignals() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGINT);
    sigaddset(&signals_, SIGTERM);
    if (const int error = pthread_sigmask(SIG_BLOCK, &signals_, nullptr)) {
      throw std::system_error(error, std::generic_category(), "pthread_sigmask");
    }
  }

  /// Whether one has come. May give up early, as after SIGCONT.
  bool await(core::Time until) const {
    const core::Duration left = std::max(until - core::Time::clock::now(), core::Duration::zero());
    const auto seconds = std::chrono::floor<std::chrono::seconds>(left);
    const timespec timeout{seconds.count(), std::chrono::nanoseconds(left - seconds).count()};
    return sigtimedwait(&signals_, nullptr, &timeout) > 0;
  }

 private:
  sigset_t signals_{};
};

/// Each node takes a descriptor, and the usual soft limit is 1,024.
void raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  if (setrlimit(RLIMIT_NOFILE, &limit) != 0) log::debug("cannot raise the limit on descriptors");
}

/// Throws now what a standby would otherwise throw on being elected, when it is needed most.
void rehearse(const CoordinatorOptions& options, const net::Key& key) {
  const net::Address address =
      net::choose_listen_address(net::Address::parse(options.listen, "listen"), key);
  KVFERRY_REQUIRE(address.port != 0,
                  "with --etcd, --listen needs a fixed port, which the nodes have in their list");

  net::EventLoop never_run;
  const net::Listener listener(never_run, address, {}, {});
  if (options.metrics.empty()) return;
  const net::Listener metrics(never_run, net::Address::parse(options.metrics, "metrics").resolved(),
                              {}, {});
}

void announce(const std::string& address) { write(stdout, "listening on " + address + '\n'); }

void serve_while_elected(const ServeOptions& options, const StopSignals& stop) {
  coordinator::Election election(options.etcd, options.election, options.coordinator.listen,
                                 Seconds(options.etcd_lease_s));
  const CoordinatorOptions& serving = options.coordinator;
  const net::Key key = net::find_key(serving.token, serving.insecure, serving.token_file);
  rehearse(serving, key);
  write(stdout, "standing by\n");
  std::optional<coordinator::Server> server;  // closes before the election is given up
  while (!stop.await(election.next_timer())) {
    election.campaign();
    if (server) election.on_rival(server->take_rival_term());
    if (election.leads() && !server)
      announce(server.emplace(serving, key, options.election).address());
    if (!election.leads() && server) {
      server.reset();
      write(stdout, "standing by\n");
    }
    if (server) server->set_unconfirmed(!election.holds_lease());
    election.depose_predecessors(key);
  }
}

}  // namespace

void run_coordinator(const ServeOptions& options) {
  const StopSignals stop;
  raise_descriptor_limit();
  if (!options.etcd.empty()) return serve_while_elected(options, stop);

  const Coordinator coordinator(options.coordinator);
  announce(coordinator.address());
  while (!stop.await(core::Time::max())) continue;
}

}  // namespace kvferry::cli
