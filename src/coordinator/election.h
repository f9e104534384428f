#pragma once

#include <optional>
#include <string>

#include "coordinator/etcd.h"
#include "kvferry/options.h"

namespace kvferry::coordinator {

/// One candidate's part in an election. The leader is whoever's lease holds the election's key in
/// etcd. One thread uses it.
///
/// A leader counts its lease from before it asked for the renewal, and gives up a fifth early, so
/// it has stopped before etcd lets another start. No clock is compared.
class Election {
 public:
  /// `address` is stored under the key, for operators. Throws as Etcd does, and for a bad name.
  Election(const EtcdCluster& cluster, const std::string& name, std::string address, Seconds lease);
  /// Gives the place up, so that a standby need not wait for the lease. Stop serving first.
  ~Election();
  Election(const Election&) = delete;
  Election& operator=(const Election&) = delete;

  /// Takes the place if it is vacant, or keeps it. In a leader it returns by the end of its term,
  /// however etcd behaves.
  void campaign();

  bool leads() const { return core::Time::clock::now() < term_end_; }
  /// When to call `campaign` again.
  core::Time next_timer() const { return next_timer_; }

 private:
  core::Time seek_term(core::Time deadline);

  std::string key_;
  std::string address_;
  std::chrono::seconds duration_;
  Etcd etcd_;
  std::optional<Etcd::LeaseId> lease_;  // kept while it may hold the key
  core::Time term_end_;
  core::Time next_timer_;
  core::Time next_warning_;
};

}  // namespace kvferry::coordinator
