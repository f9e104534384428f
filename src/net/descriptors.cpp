#include "net/descriptors.h"

#include <fmt/core.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <vector>

namespace kvferry::net {

void require_descriptors(size_t count, std::string_view purpose) {
  std::vector<int> held;
  held.reserve(count);
  int error = 0;
  while (held.size() < count && error == 0) {
    const int opened = eventfd(0, EFD_CLOEXEC);
    opened < 0 ? void(error = errno) : held.push_back(opened);
  }
  for (const int opened : held) close(opened);
  if (error == 0) return;
  throw std::runtime_error(
      fmt::format("{} file descriptors are free, and {} needs {} ({}); raise `ulimit -n`",
                  held.size(), purpose, count, std::generic_category().message(error)));
}

}  // namespace kvferry::net
