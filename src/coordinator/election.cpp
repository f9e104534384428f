#include "coordinator/election.h"

#include <algorithm>
#include <sstream>
#include <system_error>
#include <utility>

#include "base/log.h"
#include "base/require.h"
#include "coordinator/query.h"
#include "core/cache/shard.h"

namespace kvferry::coordinator {
namespace {

using namespace std::chrono_literals;

/// Between a standby's looks at the key, and between tries while etcd does not answer.
constexpr core::Duration kPause = 100ms;
constexpr core::Duration kLongestCall = 1s;
constexpr core::Duration kDeposalPause = 2s;
constexpr core::Time kNoDeadline = core::Time::max();

constexpr const char* kLeaders = "/kvferry/leaders/";
/// Under it are the addresses of the latest leaders, one a line and the newest first.
constexpr const char* kHistory = "/kvferry/history/";
constexpr size_t kMaxPredecessors = 8;

core::Time now() { return core::Time::clock::now(); }

core::Duration fifth_of(core::Duration lease) { return lease / 5; }

core::Duration patience_for(core::Duration lease) {
  return std::min(fifth_of(lease), kLongestCall);
}

}  // namespace

Election::Election(const EtcdCluster& cluster, std::string name, std::string address, Seconds lease)
    : name_(std::move(name)),
      address_(std::move(address)),
      duration_(std::chrono::ceil<std::chrono::seconds>(lease)),
      etcd_(cluster, patience_for(duration_)) {
  KVFERRY_REQUIRE(!name_.empty(), "the election's name is empty");
  core::check_name("the election's name", name_);
}

Election::~Election() {
  try {
    if (lease_) etcd_.revoke(*lease_, now() + kLongestCall);
  } catch (const EtcdError& error) {
    log::warn("cannot resign, so a standby must wait for the lease: etcd at {}", error.what());
  }
}

void Election::campaign() {
  const core::Time start = now();
  core::Duration pause = kPause;
  try {
    seek_term();
    if (holds_lease()) pause = fifth_of(duration_);
    if (holds_lease() && !predecessors_) meet_predecessors();
    next_warning_ = {};
  } catch (const EtcdError& error) {
    // More than once, since the cause may change: an etcd that was down has a wrong certificate.
    if (start >= next_warning_) {
      log::warn("cannot use etcd at {}{}", error.what(),
                leads() ? "; serving on until another leader is known" : "");
      next_warning_ = start + 1min;
    }
  }
  next_timer_ = start + pause;
}

void Election::seek_term() {
  const std::string key = kLeaders + name_;
  std::optional<Etcd::Holder> holder = etcd_.holder_of(key, kNoDeadline);
  if (!holder) {
    term_end_ = {};
    predecessors_.reset();
    if (!lease_ || etcd_.renew(*lease_, kNoDeadline) == 0s)
      lease_ = etcd_.grant(duration_, kNoDeadline);
    etcd_.create(key, address_, *lease_, kNoDeadline);
    holder = etcd_.holder_of(key, kNoDeadline);
    if (!holder) return;
  }
  if (holder->lease != lease_) {
    lease_.reset();
    term_end_ = {};
    was_elected_ = false;
    return;
  }
  const core::Time asked = now();
  const core::Duration granted = etcd_.renew(*lease_, kNoDeadline);
  term_end_ = asked + granted - fifth_of(granted);
  if (!holds_lease()) return;
  term_ = holder->revision;
  was_elected_ = true;
  deposed_ = false;
}

void Election::meet_predecessors() {
  std::istringstream lines(etcd_.get(kHistory + name_, kNoDeadline));
  net::Address own = net::Address::parse(address_, "listen");
  if (own.is_wildcard()) own.host = etcd_.own_host();
  std::vector<std::string> others;
  std::string history = own.to_string() + '\n';
  for (std::string line; others.size() < kMaxPredecessors && std::getline(lines, line);) {
    if (line != own.to_string()) history += others.emplace_back(line) + '\n';
  }
  etcd_.put(kHistory + name_, history, kNoDeadline);
  predecessors_ = std::move(others);
  next_deposal_ = {};
}

void Election::depose_predecessors(const net::Key& key) {
  if (!leads() || !predecessors_ || predecessors_->empty() || now() < next_deposal_) return;
  try {
    predecessors_ = depose(*predecessors_, {name_, term_}, key, patience_for(duration_));
  } catch (const std::system_error& error) {
    log::info("cannot tell the earlier leaders for now: {}", error.what());
  }
  next_deposal_ = now() + kDeposalPause;
}

}  // namespace kvferry::coordinator
