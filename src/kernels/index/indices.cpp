#include "kernels/index/indices.h"

#include "kernels/backends.h"

namespace kvferry::kernels {

std::optional<int32_t> first_out_of_range(const Routes& routes, int64_t tokens) {
  return std::visit(
      [tokens](const auto& route_of) -> std::optional<int32_t> {
        for (int32_t token = 0; token < tokens; ++token) {
          if (route_of(token).out_of_range()) return token;
        }
        return std::nullopt;
      },
      routes);
}

void run(const Expansion& expansion, const gpu::Executor& executor) {
  if (expansion.requests <= 0) return;
  if (executor.device.is_cuda()) {
    cuda::run(expansion, executor);
    return;
  }
  for (int64_t number = 0; number < expansion.requests; ++number) {
    const Expansion::Request request = expansion[number];
    if (expansion.out_of_range(request)) continue;
    for (uint32_t position = 0; position < request.length; ++position) {
      expansion.write(request, position);
    }
  }
}

}  // namespace kvferry::kernels
