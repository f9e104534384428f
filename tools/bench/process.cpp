#include "bench/process.h"

#include <fmt/core.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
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

/// This process's, with NCCL confined to loopback.
std::vector<std::string> worker_environment(bool tcp_only) {
  static int started = 0;
  // NCCL refuses two ranks on one GPU unless it takes them to be on different machines.
  std::vector<std::string> variables{fmt::format("NCCL_HOSTID=kvferry-worker-{}", started++),
                                     "NCCL_SOCKET_IFNAME==lo", "NCCL_NET=Socket",
                                     "NCCL_RAS_ENABLE=0"};
  if (tcp_only) variables.emplace_back("UCX_TLS=tcp");
  for (char** inherited = environ; *inherited != nullptr; ++inherited) {
    const std::string_view variable = *inherited;
    const auto same_name = [name = variable.substr(0, variable.find('=') + 1)](const auto& other) {
      return other.starts_with(name);
    };
    if (std::ranges::none_of(variables, same_name)) variables.emplace_back(variable);
  }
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
  const std::vector<std::string> variables = worker_environment(tcp_only);
  std::vector<const char*> environment(variables.size() + 1, nullptr);
  for (size_t i = 0; i < variables.size(); ++i) environment[i] = variables[i].c_str();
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
