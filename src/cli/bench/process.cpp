#include "cli/bench/process.h"

#include <fmt/core.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <system_error>
#include <vector>

namespace kvferry::bench {
namespace {

void require_started(int error) {
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot start a worker");
}

std::vector<const char*> worker_environment(bool tcp_only) {
  std::vector<const char*> variables;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (tcp_only && std::string_view(*variable).starts_with("UCX_TLS=")) continue;
    variables.push_back(*variable);
  }
  if (tcp_only) variables.push_back("UCX_TLS=tcp");
  variables.push_back(nullptr);
  return variables;
}

}  // namespace

WorkerProcess::WorkerProcess(bool tcp_only) {
  std::array<int, 2> sockets{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()) != 0) {
    require_started(errno);
  }
  channel_ = std::make_unique<Channel>(sockets[0]);
  const Channel far_end(sockets[1]);

  posix_spawn_file_actions_t actions;
  require_started(posix_spawn_file_actions_init(&actions));
  const std::unique_ptr<posix_spawn_file_actions_t, int (*)(posix_spawn_file_actions_t*)> guard(
      &actions, posix_spawn_file_actions_destroy);
  require_started(posix_spawn_file_actions_adddup2(&actions, far_end.socket(), STDIN_FILENO));
  // UCX logs to standard output, which belongs to the results.
  require_started(posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO));

  const std::array<const char*, 3> arguments{"kvferry", "worker", nullptr};
  const std::vector<const char*> environment = worker_environment(tcp_only);
  require_started(posix_spawn(&pid_, "/proc/self/exe", &actions, nullptr,
                              const_cast<char* const*>(arguments.data()),
                              const_cast<char* const*>(environment.data())));
}

WorkerProcess::~WorkerProcess() {
  if (!ended_) end();
}

std::string WorkerProcess::end() {
  // A process that is already exiting keeps its own status.
  kill(pid_, SIGKILL);
  ended_ = true;
  int status = 0;
  while (waitpid(pid_, &status, 0) < 0) {
    if (errno != EINTR) return "has gone";
  }
  if (WIFEXITED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  return fmt::format("was killed by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
}

}  // namespace kvferry::bench
