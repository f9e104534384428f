#include "transport/ucx/system_limits.h"

#include <fmt/core.h>
#include <netinet/in.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <deque>
#include <sstream>
#include <stdexcept>
#include <system_error>

#include "transport/ucx/settings.h"

namespace kvferry::transport {
namespace {

/// A worker with every transport takes 16, and UCX opens others briefly.
constexpr int kDescriptors = 32;

struct Descriptor {
  explicit Descriptor(int opened) : number(opened) {}
  ~Descriptor() {
    if (number >= 0) close(number);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  int number;
};

bool is_taken(uint16_t port) {
  const Descriptor probe(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in any{.sin_family = AF_INET, .sin_port = htons(port)};
  // It never listens, so nobody can connect.
  return probe.number >= 0 &&
         bind(probe.number, reinterpret_cast<const sockaddr*>(&any), sizeof any) != 0 &&
         errno == EADDRINUSE;
}

}  // namespace

void require_descriptors() {
  std::deque<Descriptor> held;
  while (held.size() < kDescriptors) {
    const int opened = eventfd(0, EFD_CLOEXEC);
    if (opened < 0) {
      throw std::runtime_error(
          fmt::format("UCX needs {} free file descriptors and there are {} ({}); raise `ulimit -n`",
                      kDescriptors, held.size(), std::generic_category().message(errno)));
    }
    held.emplace_back(opened);
  }
}

void require_tcp_port() {
  const std::string range = ucx_variable("TCP_PORT_RANGE");
  unsigned first = 0;
  unsigned last = 0;
  char dash = 0;
  // UCX tries a single port only once, and refuses what is no range.
  if (!(std::istringstream(range) >> first >> dash >> last) || first == 0 || last > UINT16_MAX)
    return;
  for (unsigned port = first; port <= last; ++port) {
    if (!is_taken(port)) return;
  }
  throw std::runtime_error(fmt::format(
      "every port of UCX_TCP_PORT_RANGE={} is taken; UCX needs one for each peer", range));
}

std::optional<uint64_t> locked_memory_limit_bytes() {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return {};
  return limit.rlim_cur;
}

}  // namespace kvferry::transport
