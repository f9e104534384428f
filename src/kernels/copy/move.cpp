#include "kernels/copy/move.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "kernels/backends.h"

namespace kvferry::kernels {
namespace {

/// Columns are moved in strips, so that what is held back stays in the cache.
constexpr int64_t kHeldBytes = int64_t{1} << 20;
constexpr int64_t kMinStripBytes = 256;

void move_on_host(const Move& move) {
  std::vector<int32_t> sources;
  std::vector<int32_t> destinations;
  for (int32_t token = 0; token < move.tokens; ++token) {
    const Route route = move.routes(token);
    if (!route.moves()) continue;
    sources.push_back(route.source);
    destinations.push_back(route.destination);
  }
  const int64_t tokens = std::ssize(sources);
  if (tokens == 0) return;

  int64_t widest = 0;
  for (int64_t buffer = 0; buffer < move.num_buffers; ++buffer) {
    widest = std::max(widest, move.row_bytes[buffer]);
  }
  const int64_t strip_bytes = std::min(widest, std::max(kHeldBytes / tokens, kMinStripBytes));
  const auto memory = std::make_unique_for_overwrite<std::byte[]>(tokens * strip_bytes);

  for (int64_t buffer = 0; buffer < move.num_buffers; ++buffer) {
    const int64_t row_bytes = move.row_bytes[buffer];
    for (int64_t column = 0; column < row_bytes; column += strip_bytes) {
      const int64_t bytes = std::min(strip_bytes, row_bytes - column);
      const Planes rows{.origin = move.buffers[buffer] + column, .page_stride = row_bytes};
      const Planes held{.origin = reinterpret_cast<uint64_t>(memory.get()), .page_stride = bytes};
      const PlaneBatch out{.source = rows, .destination = held, .head_bytes = bytes};
      const PlaneBatch back{.source = held, .destination = rows, .head_bytes = bytes};
      cpu::run({{&out, 1}, ListedRoutes{.source = {{sources.data()}}}, tokens},
               cpu::Stores::kCached);
      cpu::run({{&back, 1}, ListedRoutes{.destination = {{destinations.data()}}}, tokens},
               cpu::Stores::kCached);
    }
  }
}

}  // namespace

void run(const Move& move, const gpu::Executor& executor) {
  if (move.tokens <= 0 || move.num_buffers <= 0) return;
  if (executor.device.is_cuda()) {
    cuda::run(move, executor);
  } else {
    move_on_host(move);
  }
}

}  // namespace kvferry::kernels
