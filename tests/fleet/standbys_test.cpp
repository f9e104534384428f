// `kvferry coordinator --etcd`, against a real etcd on loopback.

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "coordinator/query.h"
#include "fleet/cluster.h"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

/// A program, and all that it has printed.
class Program {
 public:
  explicit Program(const std::vector<std::string>& arguments)
      : file_(checked(memfd_create("output", MFD_CLOEXEC), "making a file")),
        process_({.arguments = arguments, .output = appending(), .errors = file_.get()}) {}

  Process& process() { return process_; }

  std::string output() const {
    std::string text(1 << 16, '\0');
    text.resize(checked(pread(file_.get(), text.data(), text.size(), 0), "reading a file"));
    return text;
  }

  testing::AssertionResult comes_to_print(const std::string& text) const {
    if (eventually([&] { return output().find(text) != std::string::npos; })) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "it printed: " << output();
  }

 private:
  int appending() const {
    checked(fcntl(file_.get(), F_SETFL, O_APPEND), "appending to a file");
    return file_.get();
  }

  Descriptor file_;
  Process process_;
};

std::vector<std::string> coordinator_with(std::vector<std::string> options) {
  options.insert(options.begin(), {sibling_program("kvferry"), "coordinator"});
  return options;
}

class Candidate {
 public:
  Candidate(const std::string& urls, const char* lease_s, const char* election = "test")
      : program_(coordinator_with({"--listen", address(), "--etcd", urls, "--etcd-lease", lease_s,
                                   "--election", election})) {
    EXPECT_TRUE(program_.comes_to_print("standing by"));
  }

  std::string address() const { return port_.address(); }
  Program& program() { return program_; }
  Process& process() { return program_.process(); }

  bool serves() const {
    try {
      coordinator::query_status(address(), std::nullopt, 5s);
      return true;
    } catch (const std::runtime_error&) {
      return false;
    }
  }
  bool comes_to_serve() const {
    return eventually([this] { return serves(); });
  }
  bool comes_to_stand_by() const {
    return eventually([this] { return !serves(); });
  }

 private:
  ReservedPort port_;
  Program program_;
};

class Standbys : public testing::Test {
 protected:
  void SetUp() override {
    if (access(KVFERRY_ETCD, X_OK) != 0) GTEST_SKIP() << "needs etcd, which scripts/setup fetches";
    folder_ = testing::TempDir() + "kvferry-etcd-XXXXXX";
    ASSERT_NE(mkdtemp(folder_.data()), nullptr);
    const std::string peers = "http://" + peer_port_.address();
    // Quick elections of its own let it start at once, and grant leases of a second.
    etcd_.emplace(std::vector<std::string>{
        KVFERRY_ETCD, "--data-dir=" + folder_, "--listen-client-urls=" + url(),
        "--advertise-client-urls=" + url(), "--listen-peer-urls=" + peers,
        "--initial-advertise-peer-urls=" + peers, "--initial-cluster=default=" + peers,
        "--heartbeat-interval=10", "--election-timeout=100"});
    ASSERT_TRUE(etcd_->comes_to_print("ready to serve client requests"));
  }

  void TearDown() override {
    etcd_.reset();
    if (!folder_.empty()) std::filesystem::remove_all(folder_);
  }

  std::string url() const { return "http://" + client_port_.address(); }
  Process& etcd() { return etcd_->process(); }

 private:
  ReservedPort client_port_;
  ReservedPort peer_port_;
  std::string folder_;
  std::optional<Program> etcd_;
};

TEST_F(Standbys, OneTakesOverFromAKilledLeaderAndNoTransferFails) {
  Candidate leader(url(), "2");
  ASSERT_TRUE(leader.comes_to_serve());
  Candidate standby(url(), "2");
  Cluster cluster({.coordinators = standby.address() + "," + leader.address()});
  Member& prefill = cluster.add(Duty::kPrefill);
  Member& decode = cluster.add(Duty::kDecode);
  const uint64_t paired = cluster.start_held(prefill, decode);
  EXPECT_FALSE(standby.serves());

  leader.process().kill();
  cluster.transfer(prefill, decode);
  EXPECT_TRUE(standby.serves());
  finish(prefill, decode, paired);
  decode.audit();
}

TEST_F(Standbys, LeaderThatIsToldToStopHandsOverWithoutWaitingForItsLease) {
  Candidate leader(url(), "3600");
  ASSERT_TRUE(leader.comes_to_serve());
  Candidate standby(url(), "3600");
  Candidate of_another_fleet(url(), "3600", "a name with \"quotes\"");
  EXPECT_TRUE(of_another_fleet.comes_to_serve());
  EXPECT_FALSE(standby.serves());

  leader.process().signal(SIGTERM);
  EXPECT_EQ(leader.process().wait(kPatience), 0);
  EXPECT_TRUE(standby.comes_to_serve());
}

TEST_F(Standbys, LeaderKeepsItsPlaceByRenewingAndStepsDownWhenItCannot) {
  Candidate leader(url(), "2");
  ASSERT_TRUE(leader.comes_to_serve());
  pause_for(2.5s);
  EXPECT_EQ(leader.program().output().find("\nstanding by"), std::string::npos);

  etcd().freeze();
  EXPECT_TRUE(leader.comes_to_stand_by());
  EXPECT_TRUE(leader.program().comes_to_print("cannot use etcd"));
  etcd().thaw();
  EXPECT_TRUE(leader.comes_to_serve());
}

TEST_F(Standbys, LeaderThatWasFrozenFindsItselfReplaced) {
  Candidate leader(url(), "1");
  ASSERT_TRUE(leader.comes_to_serve());
  Candidate standby(url(), "3600");

  leader.process().freeze();
  ASSERT_TRUE(standby.comes_to_serve());
  leader.process().thaw();
  EXPECT_TRUE(leader.comes_to_stand_by());
  EXPECT_TRUE(standby.serves());
}

TEST_F(Standbys, MembersThatAreDownOrNotEtcdArePassedOver) {
  const ReservedPort down;
  const Cluster not_etcd;
  Candidate candidate(
      "http://" + down.address() + ",http://" + not_etcd.address() + "," + url() + "/", "3");
  EXPECT_TRUE(candidate.comes_to_serve());
}

TEST(StandbyThatCouldNeverServe, SaysSoAtItsStart) {
  const ReservedPort etcd;
  const ReservedPort free;
  const Cluster taken;
  const std::string url = "http://" + etcd.address();
  const auto expect_refusal = [](const std::vector<std::string>& options, const char* complaint) {
    Program program(coordinator_with(options));
    EXPECT_GT(program.process().wait(kPatience), 0);
    EXPECT_NE(program.output().find(complaint), std::string::npos) << program.output();
  };
  expect_refusal({"--etcd", url, "--listen", taken.address()}, "cannot listen on");
  expect_refusal({"--etcd", url, "--listen", "nonsense"}, "must be host:port");
  expect_refusal({"--etcd", url}, "needs a fixed port");
  expect_refusal({"--etcd", url, "--listen", free.address(), "--election", ""}, "election's name");
  expect_refusal({"--etcd", "https://" + etcd.address(), "--listen", free.address()},
                 "TLS and passwords are not supported");
}

}  // namespace
}  // namespace kvferry::test
