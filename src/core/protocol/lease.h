#pragma once

#include <algorithm>

#include "core/types.h"

namespace kvferry::core {

/// Judges one end of a link by how long it has been silent, and says when to speak so as not to be
/// judged by it.
class Lease {
 public:
  /// `own` is how long this end waits, `theirs` how long the other does.
  Lease(Duration own, Duration theirs, Time now)
      : patience_(own), interval_(theirs / 4), heard_(now), spoke_(now) {}

  Duration patience() const { return patience_; }
  void set_patience(Duration own) { patience_ = own; }
  void heard(Time now) { heard_ = now; }
  void spoke(Time now) { spoke_ = now; }

  bool expired(Time now) const { return now >= heard_ + patience_; }
  bool heartbeat_due(Time now) const { return now >= spoke_ + interval_; }
  Time next_timer() const { return std::min(heard_ + patience_, spoke_ + interval_); }

 private:
  Duration patience_;
  Duration interval_;
  Time heard_;
  Time spoke_;
};

}  // namespace kvferry::core
