#pragma once

#include <optional>
#include <string>

namespace kvferry::bench {

/// Lines of text to and from another process, over a socket that it owns.
class Channel {
 public:
  explicit Channel(int socket) : socket_(socket) {}
  ~Channel();
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  int socket() const { return socket_; }

  /// A line to a process that has gone is dropped: the next `read_line` tells.
  void write_line(std::string line) const;
  /// Waits for the next line. Empty once the other process has gone.
  std::optional<std::string> read_line();

 private:
  int socket_;
  std::string unread_;
};

}  // namespace kvferry::bench
