#include "transport/partner.h"

#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <utility>

namespace kvferry::test {
namespace {

constexpr const char* kMessageVariable = "KVFERRY_TEST_MESSAGE";

}  // namespace

bool Partner::leads() { return std::getenv(kMessageVariable) == nullptr; }

Partner::Partner(const std::string& message)
    : message_(leads() ? message : std::getenv(kMessageVariable)) {
  if (!leads()) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    socket_.emplace(dup(STDIN_FILENO));
    return;
  }
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw std::runtime_error("socketpair failed");
  socket_.emplace(ends[0]);
  const RawSocket theirs(ends[1]);

  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  std::string program = std::filesystem::read_symlink("/proc/self/exe");
  std::string filter = std::string("--gtest_filter=") + test.test_suite_name() + "." + test.name();
  std::string brief = "--gtest_brief=1";
  std::array<char*, 4> arguments{program.data(), filter.data(), brief.data(), nullptr};
  std::string variable = std::string(kMessageVariable) + "=" + message;
  std::vector<char*> variables{variable.data()};
  for (char** known = environ; *known != nullptr; ++known) {
    if (!std::string_view(*known).starts_with("GTEST_")) variables.push_back(*known);
  }
  variables.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.descriptor(), STDIN_FILENO);
  const int error = posix_spawn(&process_, program.c_str(), &actions, nullptr, arguments.data(),
                                variables.data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::runtime_error("cannot start a second process");
}

Partner::~Partner() {
  socket_.reset();
  if (process_ == 0) return;
  if (testing::Test::HasFailure()) {
    kill();
    return;
  }
  int status = -1;
  waitpid(process_, &status, 0);
  EXPECT_EQ(status, 0) << "the second process failed";
}

void Partner::meet() const {
  socket_->write("!");
  char byte = 0;
  while (read(socket_->descriptor(), &byte, 1) < 0 && errno == EINTR) {
  }
}

void Partner::kill() {
  ::kill(process_, SIGKILL);
  waitpid(std::exchange(process_, 0), nullptr, 0);
}

void Partner::freeze() const {
  ::kill(process_, SIGSTOP);
  waitpid(process_, nullptr, WUNTRACED);
}

void Partner::thaw() const { ::kill(process_, SIGCONT); }

}  // namespace kvferry::test
