#pragma once

#include <map>

#include "core/types.h"

namespace kvferry::core {

/// Serves peers' queues in turn, starting after `last`, until none can be served. `serve(queue)`
/// says whether it did anything. Queues that empty are removed.
template <typename Queue, typename Serve>
void serve_in_turn(std::map<LinkId, Queue>& queues, LinkId& last, Serve serve) {
  auto it = queues.upper_bound(last);
  for (size_t refusals = 0; refusals < queues.size();) {
    if (it == queues.end()) it = queues.begin();
    if (it->second.empty()) {
      it = queues.erase(it);
    } else if (serve(it->second)) {
      last = (it++)->first;
      refusals = 0;
    } else {
      ++it;
      ++refusals;
    }
  }
}

}  // namespace kvferry::core
