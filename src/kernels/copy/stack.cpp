#include "kernels/copy/stack.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace kvferry::kernels {
namespace {

Planes shaped_like(const Plane& plane, int64_t page_size) {
  return {.page_size = page_size,
          .page_stride = plane.page_stride,
          .token_stride = plane.token_stride,
          .head_stride = plane.head_stride};
}

bool has_shape(const Planes& planes, const Plane& plane, int64_t page_size) {
  return planes.page_size == page_size && planes.page_stride == plane.page_stride &&
         planes.token_stride == plane.token_stride && planes.head_stride == plane.head_stride;
}

bool has_shape(const Stack& stack, const PlanePair& pair) {
  return stack.heads == pair.heads && stack.head_bytes == pair.head_bytes &&
         has_shape(stack.source, pair.source, pair.source_page_size) &&
         has_shape(stack.destination, pair.destination, pair.destination_page_size);
}

/// Evenly spaced planes need no list, which leaves a launch more room for those that do.
void drop_even_list(Planes& planes) {
  const std::vector<uint64_t>& list = planes.list;
  const uint64_t step = list.size() > 1 ? list[1] - list[0] : 0;
  const auto uneven = [step](uint64_t first, uint64_t second) { return second - first != step; };
  if (std::adjacent_find(list.begin(), list.end(), uneven) != list.end()) return;
  planes.origin = list[0];
  planes.layer_stride = static_cast<int64_t>(step);
  planes.list.clear();
}

}  // namespace

std::vector<Stack> stack_up(std::span<const PlanePair> pairs) {
  std::vector<Stack> stacks;
  for (const PlanePair& pair : pairs) {
    auto stack = std::find_if(stacks.begin(), stacks.end(),
                              [&](const Stack& candidate) { return has_shape(candidate, pair); });
    if (stack == stacks.end()) {
      stack = stacks.insert(
          stack, {.source = shaped_like(pair.source, pair.source_page_size),
                  .destination = shaped_like(pair.destination, pair.destination_page_size),
                  .layers = 0,
                  .heads = pair.heads,
                  .head_bytes = pair.head_bytes});
    }
    stack->source.list.push_back(reinterpret_cast<uint64_t>(pair.source.base));
    stack->destination.list.push_back(reinterpret_cast<uint64_t>(pair.destination.base));
    ++stack->layers;
  }
  for (Stack& stack : stacks) {
    drop_even_list(stack.source);
    drop_even_list(stack.destination);
  }
  return stacks;
}

RowShape::RowShape(const Stack& stack) {
  if (stack.head_bytes > 0 && stack.heads > kMaxRowBytes / stack.head_bytes) {
    throw std::invalid_argument("a row of " + std::to_string(stack.heads) + " x " +
                                std::to_string(stack.head_bytes) +
                                " bytes is wider than the limit of 1 GiB");
  }
  const bool adjacent = stack.source.head_stride == stack.head_bytes &&
                        stack.destination.head_stride == stack.head_bytes;
  if (adjacent || stack.heads == 1) {
    pieces = 1;
    piece_bytes = static_cast<uint32_t>(stack.row_bytes());
  } else {
    pieces = static_cast<uint32_t>(stack.heads);
    piece_bytes = static_cast<uint32_t>(stack.head_bytes);
  }
}

}  // namespace kvferry::kernels
