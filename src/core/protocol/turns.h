#pragma once

#include <map>
#include <set>
#include <utility>

#include "core/types.h"

namespace kvferry::core {

/// Whose chunk comes next, of the claims that have something to take from one sender.
///
/// The one with the least to go: it passes long ones, and equal ones end one after another, so that
/// the next are paired while the path is busy. But every fourth chunk is for the one that has
/// waited longest.
class Turns {
 public:
  bool empty() const { return places_.empty(); }
  ClaimId shortest() const { return by_bytes_.begin()->second; }
  ClaimId next() const { return served_ % 4 == 3 ? by_wait_.begin()->second : shortest(); }

  /// With no bytes to go, it leaves.
  void update(ClaimId claim, int64_t bytes, bool was_served = false) {
    uint64_t since = ++ticks_;
    if (const auto old = places_.extract(claim)) {
      by_bytes_.erase({old.mapped().bytes, claim});
      by_wait_.erase({old.mapped().since, claim});
      if (!was_served) since = old.mapped().since;
    }
    served_ += was_served ? 1 : 0;
    if (bytes == 0) return;
    places_[claim] = {bytes, since};
    by_bytes_.emplace(bytes, claim);
    by_wait_.emplace(since, claim);
  }

 private:
  struct Place {
    int64_t bytes = 0;
    uint64_t since = 0;
  };

  std::map<ClaimId, Place> places_;
  std::set<std::pair<int64_t, ClaimId>> by_bytes_;
  std::set<std::pair<uint64_t, ClaimId>> by_wait_;
  uint64_t ticks_ = 0;
  uint64_t served_ = 0;
};

/// Serves peers' queues in turn, starting after `last`, until none can be served. `serve(link,
/// queue)` says whether it did anything. Queues that empty are removed.
template <typename Queue, typename Serve>
void serve_in_turn(std::map<LinkId, Queue>& queues, LinkId& last, Serve serve) {
  auto it = queues.upper_bound(last);
  for (size_t refusals = 0; refusals < queues.size();) {
    if (it == queues.end()) it = queues.begin();
    if (it->second.empty()) {
      it = queues.erase(it);
    } else if (serve(it->first, it->second)) {
      last = (it++)->first;
      refusals = 0;
    } else {
      ++it;
      ++refusals;
    }
  }
}

}  // namespace kvferry::core
