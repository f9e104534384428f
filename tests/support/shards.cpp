#include "support/shards.h"

#include <algorithm>

namespace kvferry::test {

core::Shard shard_of(const Model& model, const Rank& rank, core::Role role, std::string instance) {
  const auto by_name = [](const auto& a, const auto& b) { return a.name < b.name; };
  core::Shard shard{role,         "model", std::move(instance), false,       rank.tp_rank,
                    rank.tp_size, {},      rank.cp_rank,        rank.cp_size};
  for (const ModelGroup& group : model.groups) {
    core::GroupShape shape{group.name, group.format, model.total_layers, false, {}};
    for (const ModelPart& part : group.parts) {
      core::RangeSet layers;
      for (const int layer : part.layers) {
        if (rank.holds_layer(layer)) layers.add({layer, layer + 1});
      }
      if (layers.empty()) continue;
      shape.parts.push_back(
          {part.name, part.dtype, part.head_bytes, part.total_heads, std::move(layers)});
    }
    std::sort(shape.parts.begin(), shape.parts.end(), by_name);
    if (!shape.parts.empty()) shard.groups.push_back(std::move(shape));
  }
  std::sort(shard.groups.begin(), shard.groups.end(), by_name);
  return shard;
}

}  // namespace kvferry::test
