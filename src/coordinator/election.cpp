#include "coordinator/election.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/require.h"
#include "core/cache/shard.h"

namespace kvferry::coordinator {
namespace {

using namespace std::chrono_literals;

/// Between a standby's looks at the key, and between tries while etcd does not answer.
constexpr core::Duration kPause = 100ms;
constexpr core::Duration kLongestCall = 1s;

core::Time now() { return core::Time::clock::now(); }

core::Duration fifth_of(core::Duration lease) { return lease / 5; }

}  // namespace

Election::Election(const EtcdCluster& cluster, const std::string& name, std::string address,
                   Seconds lease)
    : key_("/kvferry/leaders/" + name),
      address_(std::move(address)),
      duration_(std::chrono::ceil<std::chrono::seconds>(lease)),
      etcd_(cluster, std::min(fifth_of(duration_), kLongestCall)) {
  KVFERRY_REQUIRE(!name.empty(), "the election's name is empty");
  core::check_name("the election's name", name);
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
    term_end_ = seek_term(leads() ? term_end_ : core::Time::max());
    if (leads()) pause = fifth_of(duration_);
    next_warning_ = {};
  } catch (const EtcdError& error) {
    // More than once, since the cause may change: an etcd that was down has a wrong certificate.
    if (start >= next_warning_) {
      log::warn("cannot use etcd at {}", error.what());
      next_warning_ = start + 1min;
    }
  }
  next_timer_ = std::min(start + pause, leads() ? term_end_ : core::Time::max());
}

/// Returns the end of this candidate's term, which is in the past if another leads.
core::Time Election::seek_term(core::Time deadline) {
  std::optional<Etcd::LeaseId> holder = etcd_.lease_of(key_, deadline);
  if (!holder) {
    // If it was this one's key, and someone deleted it, another may have it at any moment.
    if (leads()) return {};
    if (!lease_ || etcd_.renew(*lease_, deadline) == 0s) lease_ = etcd_.grant(duration_, deadline);
    etcd_.create(key_, address_, *lease_, deadline);
    holder = etcd_.lease_of(key_, deadline);
  }
  if (!holder || holder != lease_) {
    lease_.reset();
    return {};
  }
  const core::Time asked = now();
  const core::Duration granted = etcd_.renew(*lease_, deadline);
  return asked + granted - fifth_of(granted);
}

}  // namespace kvferry::coordinator
