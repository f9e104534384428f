#include <csignal>
#include <system_error>

#include "cli/commands.h"
#include "cli/output.h"

namespace kvferry::cli {

void run_coordinator(const ServeOptions& options) {
  // Blocked before the coordinator's thread starts, which inherits the mask: only sigwait sees
  // them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  if (const int error = pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr)) {
    throw std::system_error(error, std::generic_category(), "pthread_sigmask");
  }

  Coordinator coordinator(options.coordinator);
  write(stdout, "listening on " + coordinator.address() + '\n');
  int received = 0;
  if (const int error = sigwait(&stop_signals, &received)) {
    throw std::system_error(error, std::generic_category(), "sigwait");
  }
  coordinator.close();
}

}  // namespace kvferry::cli
