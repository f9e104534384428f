// `kvferry coordinator --etcd`, against a real etcd on loopback.

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "coordinator/query.h"
#include "fleet/cluster.h"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

/// A program, and all that it has printed.
class Program {
 public:
  explicit Program(const std::vector<std::string>& arguments,
                   const std::vector<std::pair<std::string, std::string>>& environment = {})
      : file_(checked(memfd_create("output", MFD_CLOEXEC), "making a file")),
        process_({.arguments = arguments,
                  .environment = environment,
                  .output = appending(),
                  .errors = file_.get()}) {}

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

std::vector<std::string> joined(std::vector<std::string> first,
                                const std::vector<std::string>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::vector<std::string> coordinator_with(const std::vector<std::string>& options) {
  return joined({sibling_program("kvferry"), "coordinator"}, options);
}

class Candidate {
 public:
  /// Each has a proxy in its environment that leads nowhere.
  Candidate(const std::string& urls, const char* lease_s, const char* election = "test",
            const std::vector<std::string>& options = {})
      : program_(
            coordinator_with(joined(options, {"--listen", address(), "--etcd", urls, "--etcd-lease",
                                              lease_s, "--election", election})),
            {{"http_proxy", proxy_.address()},
             {"https_proxy", proxy_.address()},
             {"no_proxy", ""},
             {"NO_PROXY", ""}}) {
    EXPECT_TRUE(program_.comes_to_print("standing by"));
  }

  std::string address() const { return port_.address(); }
  Program& program() { return program_; }
  Process& process() { return program_.process(); }

  bool serves() const {
    try {
      coordinator::query_status(address(), {}, 5s);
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
  ReservedPort proxy_;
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
    etcd_.emplace(
        joined({KVFERRY_ETCD, "--data-dir=" + file("data"), "--listen-client-urls=" + url(),
                "--advertise-client-urls=" + url(), "--listen-peer-urls=" + peers,
                "--initial-advertise-peer-urls=" + peers, "--initial-cluster=default=" + peers,
                "--heartbeat-interval=10", "--election-timeout=100"},
               secure()));
    ASSERT_TRUE(etcd_->comes_to_print("ready to serve client requests"));
  }

  void TearDown() override {
    etcd_.reset();
    if (!folder_.empty()) std::filesystem::remove_all(folder_);
  }

  /// Returns more options for etcd.
  virtual std::vector<std::string> secure() { return {}; }
  virtual std::string url() const { return "http://" + address(); }
  std::string address() const { return client_port_.address(); }
  std::string file(const std::string& name) const { return folder_ + "/" + name; }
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

TEST_F(Standbys, LeaderKeepsItsPlaceByRenewingAndServesOnWithoutEtcd) {
  const ReservedPort metrics;
  Candidate leader(url(), "1", "test", {"--metrics", metrics.address()});
  ASSERT_TRUE(leader.comes_to_serve());
  const auto comes_to_show = [&](const char* figure) {
    return eventually([&] {
      Program curl({"curl", "--silent", "--noproxy", "*", metrics.address() + "/metrics"});
      curl.process().wait(kPatience);
      pause_for(50ms);
      return curl.output().find(std::string("\nkvferry_coordinator_without_etcd ") + figure) !=
             std::string::npos;
    });
  };
  Candidate standby(url(), "1");
  pause_for(1.5s);
  EXPECT_FALSE(standby.serves());

  etcd().freeze();
  EXPECT_TRUE(leader.program().comes_to_print("serving on until another leader is known"));
  EXPECT_TRUE(comes_to_show("1"));
  Cluster cluster({.coordinators = standby.address() + "," + leader.address()});
  Member& prefill = cluster.add(Duty::kPrefill);
  Member& decode = cluster.add(Duty::kDecode);
  cluster.transfer(prefill, decode);
  EXPECT_FALSE(standby.serves());

  standby.process().kill();
  etcd().thaw();
  EXPECT_TRUE(comes_to_show("0"));
  EXPECT_EQ(leader.program().output().find("\nstanding by"), std::string::npos);
}

TEST_F(Standbys, LeaderThatIsCutOffFromEtcdHearsOfItsSuccessorFromThatOne) {
  const ReservedPort way;
  Program gateway({KVFERRY_ETCD, "gateway", "start", "--endpoints=" + address(),
                   "--listen-addr=" + way.address()});
  Candidate leader("http://" + way.address(), "1");
  ASSERT_TRUE(leader.comes_to_serve());
  gateway.process().kill();
  EXPECT_TRUE(leader.program().comes_to_print("cannot use etcd"));

  pause_for(2s);  // so that the successor never sees its key
  EXPECT_TRUE(leader.serves());
  Candidate successor(url(), "1");
  EXPECT_TRUE(successor.comes_to_serve());
  EXPECT_TRUE(leader.comes_to_stand_by());
  EXPECT_TRUE(successor.serves());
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

TEST_F(Standbys, OfTwoLeadersWithoutEtcdTheLaterStays) {
  Candidate first(url(), "1");
  ASSERT_TRUE(first.comes_to_serve());
  Candidate second(url(), "1");
  first.process().freeze();
  ASSERT_TRUE(second.comes_to_serve());
  etcd().freeze();
  EXPECT_TRUE(second.program().comes_to_print("serving on until another leader is known"));
  pause_for(1s);  // the rest of its lease

  first.process().thaw();
  EXPECT_TRUE(first.comes_to_stand_by());
  coordinator::depose({second.address()}, {"test", 1}, {}, 5s);
  pause_for(1s);
  EXPECT_TRUE(second.serves());
}

TEST_F(Standbys, OneServesWithTheTokensThatItHadThoughTheirFileIsEmptyNow) {
  std::ofstream(file("token")) << "ours";
  Candidate leader(url(), "3600");
  ASSERT_TRUE(leader.comes_to_serve());
  Candidate standby(url(), "3600", "test", {"--token-file", file("token")});
  std::filesystem::resize_file(file("token"), 0);
  leader.process().signal(SIGTERM);
  ASSERT_TRUE(standby.program().comes_to_print("listening on"));
  EXPECT_TRUE(coordinator::query_status(standby.address(), {}, 5s, "ours").nodes.empty());
}

TEST_F(Standbys, LeaderOutlastsAWantOfDescriptors) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "the sanitizer opens a pipe to check an object's type";
#endif
  Candidate first(url(), "3600");
  ASSERT_TRUE(first.comes_to_serve());
  Candidate second(url(), "1");
  first.process().signal(SIGTERM);
  ASSERT_TRUE(second.comes_to_serve());

  rlimit usual{};
  const pid_t id = second.process().id();
  checked(prlimit(id, RLIMIT_NOFILE, nullptr, &usual), "reading a limit");
  const rlimit few{3, usual.rlim_max};
  checked(prlimit(id, RLIMIT_NOFILE, &few, nullptr), "lowering a limit");
  pause_for(2.5s);  // it calls its predecessor every 2 s
  checked(prlimit(id, RLIMIT_NOFILE, &usual, nullptr), "raising a limit");
  EXPECT_TRUE(second.comes_to_serve()) << second.program().output();
}

TEST_F(Standbys, MembersThatAreDownOrNotEtcdArePassedOver) {
  const ReservedPort down;
  const Cluster not_etcd;
  Candidate candidate(
      "http://" + down.address() + ",http://" + not_etcd.address() + "," + url() + "/", "3");
  EXPECT_TRUE(candidate.comes_to_serve());
}

TEST_F(Standbys, LeaderStopsPromptlyThoughEtcdIsSilent) {
  Candidate leader(url(), "3600");
  ASSERT_TRUE(leader.comes_to_serve());
  etcd().freeze();
  leader.process().signal(SIGTERM);
  EXPECT_EQ(leader.process().wait(5s), 0);
  EXPECT_TRUE(leader.program().comes_to_print("cannot resign"));
}

/// Its etcd speaks only TLS, and asks for a client certificate.
class StandbysOverTls : public Standbys {
 protected:
  std::vector<std::string> secure() override {
    certify("ca", {});
    certify("other-ca", {});
    const std::vector<std::string> signed_by_ca{"-CA", file("ca.pem"), "-CAkey", file("ca.key")};
    certify("etcd", joined(signed_by_ca, {"-addext", "subjectAltName=IP:127.0.0.1"}));
    certify("client", signed_by_ca);
    return {"--cert-file=" + file("etcd.pem"), "--key-file=" + file("etcd.key"),
            "--trusted-ca-file=" + file("ca.pem"), "--client-cert-auth"};
  }
  std::string url() const override { return "https://" + address(); }

  std::vector<std::string> trusting(const std::string& ca) const {
    return {"--cacert", file(ca + ".pem")};
  }
  std::vector<std::string> known_as(const std::string& name) const {
    return {"--cert", file(name + ".pem"), "--key", file(name + ".key")};
  }

 private:
  void certify(const std::string& name, const std::vector<std::string>& options) const {
    Program openssl(joined({"openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
                            "ec_paramgen_curve:P-256", "-noenc", "-subj", "/CN=" + name, "-out",
                            file(name + ".pem"), "-keyout", file(name + ".key")},
                           options));
    EXPECT_EQ(openssl.process().wait(kPatience), 0) << openssl.output();
  }
};

TEST_F(StandbysOverTls, OneTakesOverFromALeaderThatResigns) {
  const std::vector<std::string> options = joined(trusting("ca"), known_as("client"));
  Candidate leader(url(), "3600", "test", options);
  ASSERT_TRUE(leader.comes_to_serve()) << leader.program().output();
  Candidate standby(url(), "3600", "test", options);
  EXPECT_FALSE(standby.serves());

  leader.process().signal(SIGTERM);
  EXPECT_TRUE(standby.comes_to_serve());
}

TEST_F(StandbysOverTls, WrongCertificatesAreRefusedWithTheCause) {
  const auto expect_refusal = [](const std::string& at, const std::vector<std::string>& options,
                                 const char* cause) {
    Candidate candidate(at, "3600", "test", options);
    EXPECT_TRUE(candidate.program().comes_to_print("cannot use etcd at " + at));
    EXPECT_TRUE(candidate.program().comes_to_print(cause));
    EXPECT_FALSE(candidate.serves());
  };
  const std::vector<std::string> client = known_as("client");
  expect_refusal(url(), joined(trusting("other-ca"), client), "SSL certificate");
  expect_refusal(url(), client, "SSL certificate");
  expect_refusal("https://localhost" + address().substr(address().find(':')),
                 joined(trusting("ca"), client), "subject name");
  expect_refusal(url(),
                 joined(trusting("ca"), {"--cert", file("client.pem"), "--key", file("ca.key")}),
                 "private key");
  // With TLS 1.3, etcd's alert races with its closing of the connection, so the words vary.
  expect_refusal(url(), trusting("ca"), "");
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
  expect_refusal({"--etcd", etcd.address()}, "must begin with https:// or http://");
  expect_refusal({"--etcd", url + "/v3"}, "must be host:port");
  expect_refusal({"--etcd", "https://root:secret@" + etcd.address()},
                 "passwords are not supported");
  const std::string any_file = sibling_program("kvferry");
  expect_refusal({"--etcd", url, "--cacert", any_file}, "https:// where a certificate is given");
  expect_refusal({"--etcd", url, "--cacert", any_file + ".pem"}, "does not exist");
  expect_refusal({"--etcd", url, "--cert", any_file}, "--cert requires --key");
}

}  // namespace
}  // namespace kvferry::test
