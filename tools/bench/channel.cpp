#include "bench/channel.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <string_view>
#include <system_error>

namespace kvferry::bench {

Channel::~Channel() { close(socket_); }

void Channel::write_line(std::string line) const {
  line += '\n';
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t sent = send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      rest.remove_prefix(sent);
    } else if (errno == EPIPE || errno == ECONNRESET) {
      return;
    } else if (errno != EINTR) {
      throw std::system_error(errno, std::generic_category(), "writing to a worker's socket");
    }
  }
}

std::optional<std::string> Channel::read_line() {
  while (unread_.find('\n') == std::string::npos) {
    std::array<char, 4096> block{};
    const ssize_t received = recv(socket_, block.data(), block.size(), 0);
    if (received > 0) {
      unread_.append(block.data(), received);
    } else if (received == 0 || errno == ECONNRESET) {
      return std::nullopt;
    } else if (errno != EINTR) {
      throw std::system_error(errno, std::generic_category(), "reading from a worker's socket");
    }
  }
  std::string line = unread_.substr(0, unread_.find('\n'));
  unread_.erase(0, line.size() + 1);
  return line;
}

}  // namespace kvferry::bench
