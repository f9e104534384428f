// Stands in for nccl.cpp in a build without NCCL's header.

#include <stdexcept>

#include "bench/players/player.h"

namespace kvferry::bench {

std::optional<std::string> nccl_obstacle() { return "this kvferry was built without NCCL"; }

std::unique_ptr<Player> make_nccl_player(const Assignment& /*assignment*/) {
  throw std::runtime_error(nccl_obstacle().value_or(""));
}

}  // namespace kvferry::bench
