#pragma once

#include <optional>

#include "core/types.h"

namespace kvferry::core {

/// Adds up the stretches of time in which it runs.
class Stopwatch {
 public:
  bool runs() const { return since_.has_value(); }
  Duration read(Time now) const { return since_ ? total_ + (now - *since_) : total_; }

  void set(bool running, Time now) {
    total_ = read(now);
    since_ = running ? std::optional(now) : std::nullopt;
  }

 private:
  Duration total_{};
  std::optional<Time> since_;
};

}  // namespace kvferry::core
