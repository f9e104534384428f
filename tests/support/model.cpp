#include "support/model.h"

#include <fmt/core.h>

namespace kvferry::test {

std::vector<int> numbers(int first, int end) {
  std::vector<int> list;
  for (int number = first; number < end; ++number) list.push_back(number);
  return list;
}

Model Model::gqa(int layers, int heads, int64_t head_bytes) {
  const ModelPart k{"k", "bfloat16", head_bytes, heads, numbers(0, layers)};
  ModelPart v = k;
  v.name = "v";
  return {layers, {{"kv", {k, v}}}};
}

Model Model::mla(int layers, int64_t row_bytes) {
  return {layers, {{"kv", {{"latent", "bfloat16", row_bytes, 1, numbers(0, layers)}}}}};
}

std::vector<int> Rank::heads(int total_heads) const {
  // Lay the heads and the ranks along one line, each head `tp_size` long and each rank
  // `total_heads`. Where there are enough heads, each goes to the rank in which it ends; where
  // there are not, each rank takes the head in which it starts.
  std::vector<int> held;
  const int start = tp_rank * total_heads;
  for (int head = 0; head < total_heads; ++head) {
    const int head_end = (head + 1) * tp_size;
    const int reach = total_heads >= tp_size ? total_heads : tp_size;
    if (head_end > start && head_end <= start + reach) held.push_back(head);
  }
  return held;
}

std::vector<Rank> ranks_of(int tp_size, const std::vector<int>& stage_layers) {
  std::vector<Rank> ranks;
  int first = 0;
  for (const int count : stage_layers) {
    for (int rank = 0; rank < tp_size; ++rank) {
      ranks.push_back({rank, tp_size, first, first + count});
    }
    first += count;
  }
  return ranks;
}

std::string to_string(const Model& model) {
  std::string text = fmt::format("{} layers", model.total_layers);
  for (const ModelGroup& group : model.groups) {
    for (const ModelPart& part : group.parts) {
      text += fmt::format(", {}/{} with {} heads of {} bytes in {} layers", group.name, part.name,
                          part.total_heads, part.head_bytes, part.layers.size());
    }
  }
  return text;
}

std::string to_string(const Memory& memory) {
  constexpr const char* kOrders[] = {"NHD", "HND", "packed", "cross-layer", "page-first"};
  return fmt::format("{}, {} pages of {}, padded by {}, on the {}",
                     kOrders[static_cast<int>(memory.order)], memory.num_pages, memory.page_size,
                     memory.padding_bytes, memory.device.is_cuda() ? "GPU" : "host");
}

}  // namespace kvferry::test
