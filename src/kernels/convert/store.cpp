#include "kernels/convert/store.h"

#include <cstring>
#include <numeric>

#include "kernels/backends.h"

namespace kvferry::kernels {
namespace {

void convert_run(const Conversion& conversion, const std::byte* source, std::byte* destination,
                 int64_t elements, double scale) {
  // The types are looked at once for each step.
  constexpr int kStep = 32;
  const int64_t from_bytes = bytes_of(conversion.from);
  const int64_t to_bytes = bytes_of(conversion.to);
  int64_t at = 0;
  for (; at + kStep <= elements; at += kStep) {
    conversion.apply<kStep>(source + at * from_bytes, destination + at * to_bytes, scale);
  }
  for (; at < elements; ++at) {
    conversion.apply<1>(source + at * from_bytes, destination + at * to_bytes, scale);
  }
}

/// Converts a token's piece number `piece`, in runs that have one scale each.
void convert_piece(const Conversion& conversion, const std::byte* source, std::byte* destination,
                   int64_t elements, int64_t piece) {
  const int64_t from_bytes = bytes_of(conversion.from);
  const int64_t to_bytes = bytes_of(conversion.to);
  const bool by_tile = conversion.scaling == Scaling::kDivideByTile;
  const int64_t per_scale = by_tile ? kTileElements : conversion.elements_per_scale;
  const int64_t run = per_scale > 0 ? std::gcd(per_scale, elements) : elements;
  for (int64_t at = 0; at < elements; at += run) {
    double scale = conversion.scale_at(per_scale > 0 ? (piece * elements + at) / per_scale : 0);
    if (by_tile) {
      const float found = conversion.scale_of_tile(source + at * from_bytes);
      std::memcpy(destination + elements * to_bytes + at / run * sizeof(found), &found,
                  sizeof(found));
      scale = found;
    }
    convert_run(conversion, source + at * from_bytes, destination + at * to_bytes, run, scale);
  }
}

void convert_on_host(const PlaneBatch& batch, const Conversion& conversion, const Store& store) {
  const RowOffsets source_rows(batch.source);
  const RowOffsets destination_rows(batch.destination);
  const auto piece = [](const Planes& planes, int64_t row, int64_t layer, int64_t head) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<std::byte*>(planes.origin + row + layer * planes.layer_stride +
                                        head * planes.head_stride);
  };
  const auto& routes = std::get<ListedRoutes>(store.routes);
  for (int32_t token = 0; token < store.tokens; ++token) {
    const Route route = routes(token);
    if (!route.moves()) continue;
    for (int64_t layer = 0; layer < batch.layers; ++layer) {
      for (int64_t head = 0; head < batch.heads; ++head) {
        convert_piece(conversion, piece(batch.source, source_rows[route.source], layer, head),
                      piece(batch.destination, destination_rows[route.destination], layer, head),
                      batch.head_bytes / bytes_of(conversion.from), layer * batch.heads + head);
      }
    }
  }
}

}  // namespace

void run(const Store& store, const gpu::Executor& executor) {
  if (store.tokens <= 0) return;
  if (executor.device.is_cuda()) {
    cuda::run(store, executor);
    return;
  }
  for (const auto& [batch, conversion] : store.batches) {
    if (conversion.keeps_bits()) {
      // The CPU's copy takes the tokens in order.
      run(Copy{{&batch, 1}, store.routes, store.tokens}, executor);
    } else {
      convert_on_host(batch, conversion, store);
    }
  }
}

}  // namespace kvferry::kernels
