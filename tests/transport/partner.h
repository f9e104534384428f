#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "engine/raw_socket.h"

namespace kvferry::test {

/// The other of two processes that run the same test. The one that the test runner started leads:
/// it starts the other, and fails if that does.
class Partner {
 public:
  static bool leads();

  /// The leader gives the follower `message`.
  explicit Partner(const std::string& message);
  ~Partner();
  Partner(const Partner&) = delete;
  Partner& operator=(const Partner&) = delete;

  const std::string& message() const { return message_; }
  /// Returns when the other has called it too, or has gone.
  void meet() const;

  // For the leader.
  void kill();
  void freeze() const;
  void thaw() const;

 private:
  std::string message_;
  std::optional<RawSocket> socket_;
  pid_t process_ = 0;
};

}  // namespace kvferry::test
