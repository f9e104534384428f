#include "fleet/process.h"

#include <dirent.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <ctime>
#include <fstream>
#include <system_error>
#include <thread>

namespace kvferry::test {
namespace {

/// UCX finds network devices in /sys, which shows the namespace of whoever mounted it.
bool enter_network(int network_namespace) {
  return setns(network_namespace, CLONE_NEWNET) == 0 && unshare(CLONE_NEWNS) == 0 &&
         mount("none", "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
         mount("sysfs", "/sys", "sysfs", 0, nullptr) == 0;
}

bool redirect(int from, int to) { return from < 0 || dup2(from, to) == to; }

[[noreturn]] void become(const Launch& launch, pid_t parent) {
  std::vector<char*> arguments;
  arguments.reserve(launch.arguments.size() + 1);
  for (const std::string& text : launch.arguments) {
    arguments.push_back(const_cast<char*>(text.c_str()));
  }
  arguments.push_back(nullptr);
  for (const auto& [name, value] : launch.environment) setenv(name.c_str(), value.c_str(), 1);
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent &&
      redirect(launch.input, STDIN_FILENO) && redirect(launch.output, STDOUT_FILENO) &&
      redirect(launch.errors, STDERR_FILENO) &&
      (launch.network_namespace < 0 || enter_network(launch.network_namespace))) {
    execvp(arguments[0], arguments.data());
  }
  perror(arguments[0]);
  _exit(127);
}

int64_t count_entries(const std::string& folder) {
  DIR* const listing = opendir(folder.c_str());
  checked(listing == nullptr ? -1 : 0, "listing a process's files");
  int64_t count = 0;
  while (const dirent* const entry = readdir(listing)) count += entry->d_name[0] == '.' ? 0 : 1;
  closedir(listing);
  return count;
}

}  // namespace

void pause_for(Seconds duration) { std::this_thread::sleep_for(duration); }

int checked(int64_t result, const char* doing) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), doing);
  return static_cast<int>(result);
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

ReservedPort::ReservedPort()
    : socket_(checked(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "making a socket")) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof address;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  checked(bind(socket_.get(), generic, length), "taking a port");
  checked(getsockname(socket_.get(), generic, &length), "asking for the port");
  // Lets a server bind it too, since this socket never listens.
  const int on = 1;
  checked(setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on), "sharing the port");
  number_ = ntohs(address.sin_port);
}

Usage usage_of(pid_t process) {
  const std::string folder = "/proc/" + std::to_string(process);
  Usage usage{.threads = count_entries(folder + "/task"),
              .descriptors = count_entries(folder + "/fd")};
  std::ifstream status(folder + "/status");
  for (std::string word; status >> word;) {
    if (word == "VmRSS:") status >> usage.resident_kib;
  }
  clockid_t clock{};
  timespec time{};
  errno = clock_getcpuclockid(process, &clock);
  checked(errno != 0 ? -1 : clock_gettime(clock, &time), "reading a process's CPU time");
  usage.cpu_time = std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  return usage;
}

std::string sibling_program(const std::string& name) {
  std::array<char, 4096> path{};
  checked(readlink("/proc/self/exe", path.data(), path.size() - 1), "finding this program");
  const std::string self = path.data();
  return self.substr(0, self.rfind('/') + 1) + name;
}

Process::Process(const Launch& launch) {
  const pid_t parent = getpid();
  id_ = checked(fork(), "starting a process");
  if (id_ == 0) become(launch, parent);
}

void Process::signal(int number) const {
  // Once collected, the id may be someone else's.
  if (!status_) ::kill(id_, number);
}

void Process::kill() {
  signal(SIGKILL);
  collect(0);
}

void Process::freeze() {
  signal(SIGSTOP);
  collect(WUNTRACED);
}

void Process::thaw() const { signal(SIGCONT); }

std::optional<int> Process::wait(Seconds patience) {
  const Clock::time_point deadline = in(patience);
  for (collect(WNOHANG); !status_ && Clock::now() < deadline; collect(WNOHANG)) usleep(1000);
  return status_;
}

void Process::collect(int options) {
  int status = 0;
  if (status_ || waitpid(id_, &status, options) != id_ || WIFSTOPPED(status)) return;
  status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace kvferry::test
