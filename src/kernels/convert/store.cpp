#include "kernels/convert/store.h"

#include "kernels/backends.h"

namespace kvferry::kernels {
namespace {

void convert_piece(const Conversion& conversion, const std::byte* source, std::byte* destination,
                   int64_t elements) {
  // The types are looked at once for each batch.
  constexpr int kBatch = 32;
  const int64_t from_bytes = bytes_of(conversion.from);
  const int64_t to_bytes = bytes_of(conversion.to);
  const double scale = conversion.current_scale();
  int64_t at = 0;
  for (; at + kBatch <= elements; at += kBatch) {
    conversion.apply<kBatch>(source + at * from_bytes, destination + at * to_bytes, scale);
  }
  for (; at < elements; ++at) {
    conversion.apply<1>(source + at * from_bytes, destination + at * to_bytes, scale);
  }
}

void convert_on_host(const Stack& stack, const Conversion& conversion, const Store& store) {
  const RowOffsets source_rows(stack.source);
  const RowOffsets destination_rows(stack.destination);
  const auto piece = [](const Planes& planes, int64_t row, int64_t layer, int64_t head) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<std::byte*>(planes.origin + row + layer * planes.layer_stride +
                                        head * planes.head_stride);
  };
  for (int32_t token = 0; token < store.tokens; ++token) {
    const Route route = store.routes(token);
    if (!route.moves()) continue;
    for (int64_t layer = 0; layer < stack.layers; ++layer) {
      for (int64_t head = 0; head < stack.heads; ++head) {
        convert_piece(conversion, piece(stack.source, source_rows[route.source], layer, head),
                      piece(stack.destination, destination_rows[route.destination], layer, head),
                      stack.head_bytes / bytes_of(conversion.from));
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
  for (const auto& [stack, conversion] : store.stacks) {
    if (conversion.keeps_bits()) {
      // The CPU's copy takes the tokens in order.
      run(Copy{{&stack, 1}, store.routes, store.tokens}, executor);
    } else {
      convert_on_host(stack, conversion, store);
    }
  }
}

}  // namespace kvferry::kernels
