#include "transport/ucx/system_limits.h"

#include <fmt/core.h>
#include <netinet/in.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <sstream>
#include <stdexcept>

#include "net/descriptors.h"
#include "transport/ucx/settings.h"

namespace kvferry::transport {
namespace {

/// A worker with every transport takes 16, and UCX opens others briefly.
constexpr int kDescriptors = 32;

bool is_taken(uint16_t port) {
  const int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (probe < 0) return false;
  const sockaddr_in any{.sin_family = AF_INET, .sin_port = htons(port)};
  // It never listens, so nobody can connect.
  const bool taken =
      bind(probe, reinterpret_cast<const sockaddr*>(&any), sizeof any) != 0 && errno == EADDRINUSE;
  close(probe);
  return taken;
}

}  // namespace

void require_descriptors() { net::require_descriptors(kDescriptors, "UCX"); }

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
