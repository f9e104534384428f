#pragma once

#include <optional>
#include <string>
#include <vector>

#include "coordinator/etcd.h"
#include "kvferry/options.h"
#include "net/token.h"

namespace kvferry::coordinator {

/// One candidate's part in an election. Whoever's lease holds the election's key in etcd leads, and
/// goes on until it learns of another: two at once can keep nodes from meeting, but do no harm. One
/// thread uses it.
///
/// A leader that is cut off from etcd cannot learn it there, so its successors tell it their term,
/// which is the revision at which etcd made their key. It obeys a later term once its own lease has
/// run out. It counts that lease from before it asked for the renewal, and a fifth short, so no
/// clock is compared.
class Election {
 public:
  /// `address` is where it would listen. Throws as Etcd does, and for a bad name.
  Election(const EtcdCluster& cluster, std::string name, std::string address, Seconds lease);
  /// Gives the place up, so that a standby need not wait for the lease. Stop serving first.
  ~Election();
  Election(const Election&) = delete;
  Election& operator=(const Election&) = delete;

  /// Takes the place if it is vacant, or keeps it.
  void campaign();
  /// Tells those that led before and may still serve, if that is due. It takes a fifth of the lease
  /// at most.
  void depose_predecessors(const net::Key& key);
  void on_rival(int64_t term) { deposed_ |= term > term_; }

  bool leads() const { return holds_lease() || (was_elected_ && !deposed_); }
  bool holds_lease() const { return core::Time::clock::now() < term_end_; }
  /// When to call `campaign` again.
  core::Time next_timer() const { return next_timer_; }

 private:
  void seek_term();
  void meet_predecessors();

  std::string name_;
  std::string address_;
  std::chrono::seconds duration_;
  Etcd etcd_;
  std::optional<Etcd::LeaseId> lease_;  // kept while it may hold the key
  int64_t term_ = 0;
  bool was_elected_ = false;  // and etcd has shown no other since
  bool deposed_ = false;      // since its last renewal
  /// Those that have yet to hear of this term. Unset until they have been looked up.
  std::optional<std::vector<std::string>> predecessors_;
  core::Time term_end_;
  core::Time next_timer_;
  core::Time next_warning_;
  core::Time next_deposal_;
};

}  // namespace kvferry::coordinator
