#include "core/protocol/mismatch.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"

namespace kvferry::core {
namespace {

template <typename Named>
std::string list_names(const std::vector<Named>& items) {
  std::string text;
  for (const Named& item : items) text += (text.empty() ? "" : ", ") + quote(item.name);
  return text;
}

std::string parts_in_layer(const GroupShape& group, int32_t layer) {
  std::vector<PartShape> present;
  for (const PartShape& part : group.parts) {
    if (part.layers.contains({layer, layer + 1})) present.push_back(part);
  }
  return list_names(present);
}

/// No other pipeline stage can make up for what this rank lacks.
bool is_whole_pipeline(const Shard& shard) {
  return shard.alone || shard.layers().count() == shard.total_layers();
}

class Comparison {
 public:
  Comparison(const Shard& sender, const Shard& receiver) : sender_(sender), receiver_(receiver) {}

  std::optional<Failure> run() const {
    if (sender_.model != receiver_.model) {
      return differs("model", quote(sender_.model), quote(receiver_.model), "",
                     "start both with the same model");
    }
    if (lacks_group(sender_, receiver_) || lacks_group(receiver_, sender_)) {
      return differs("the set of groups", list_names(sender_.groups), list_names(receiver_.groups),
                     "", "give both the same cache groups");
    }
    for (const GroupShape& sent : sender_.groups) {
      const GroupShape* const held = receiver_.find(sent.name);
      if (held == nullptr) continue;
      if (auto failure = compare_groups(sent, *held)) return failure;
    }
    return std::nullopt;
  }

  template <typename Value>
  Failure differs(std::string_view field, const Value& sent, const Value& held,
                  std::string_view place, std::string_view advice) const {
    return {ErrorCode::kMismatch,
            fmt::format("{} differs{}: {} sends {}, {} holds {}; {}", field, place, sender_.name(),
                        sent, receiver_.name(), held, advice)};
  }

  std::string in_group(std::string_view group) const {
    const bool several = sender_.groups.size() > 1 || receiver_.groups.size() > 1;
    return several ? " in group " + quote(group) : "";
  }

 private:
  static bool lacks_group(const Shard& shard, const Shard& other) {
    for (const GroupShape& group : other.groups) {
      if (shard.find(group.name) == nullptr) return is_whole_pipeline(shard);
    }
    return false;
  }

  std::optional<Failure> compare_groups(const GroupShape& sent, const GroupShape& held) const {
    if (sent.format != held.format) {
      return differs("format", quote(sent.format), quote(held.format), in_group(sent.name),
                     "start both with the same KV format");
    }
    if (sent.total_layers != held.total_layers) {
      return differs("total_layers", sent.total_layers, held.total_layers, in_group(sent.name),
                     "give every rank the number of layers of the whole model");
    }

    const RangeSet sent_layers = sent.layers();
    const RangeSet held_layers = held.layers();
    const RangeSet only_sent = sent_layers.without(held_layers);
    const RangeSet only_held = held_layers.without(sent_layers);
    if ((!only_sent.empty() && is_whole_pipeline(receiver_)) ||
        (!only_held.empty() && is_whole_pipeline(sender_))) {
      return differs("the set of layers", sent_layers.to_string(), held_layers.to_string(),
                     in_group(sent.name), "check first_layer and layer_ids");
    }

    for (const RangeSet& odd :
         {lacking(sent, held).without(only_held), lacking(held, sent).without(only_sent)}) {
      if (odd.empty()) continue;
      const int32_t layer = odd.bounds().begin;
      return differs("the set of parts", parts_in_layer(sent, layer), parts_in_layer(held, layer),
                     fmt::format(" in layer {}{}", layer, in_group(sent.name)),
                     "describe both caches with the same parts");
    }

    for (const PartShape& part : sent.parts) {
      const PartShape* const other = held.find(part.name);
      if (other == nullptr) continue;
      if (auto failure = compare_parts(part, *other, sent.name)) return failure;
    }
    if (const auto planes = sent.find_unshared(held)) {
      const auto name = [&](PlaneId plane) {
        return fmt::format("part {} of layer {}", quote(held.parts[plane.part].name), plane.layer);
      };
      return differs("sharing",
                     fmt::format("{} apart from {}", name(planes->first), name(planes->second)),
                     std::string("them in the same memory"), in_group(sent.name),
                     "give each a tensor of its own, or share them on both sides");
    }
    return std::nullopt;
  }

  /// The layers in which `other` has a part that `group` has not.
  static RangeSet lacking(const GroupShape& group, const GroupShape& other) {
    RangeSet layers;
    for (const PartShape& part : other.parts) {
      const PartShape* const own = group.find(part.name);
      for (const Range range : own != nullptr ? part.layers.without(own->layers) : part.layers) {
        layers.add(range);
      }
    }
    return layers;
  }

  std::optional<Failure> compare_parts(const PartShape& sent, const PartShape& held,
                                       std::string_view group) const {
    const auto place = [&] { return " for part " + quote(sent.name) + in_group(group); };
    // A format's bytes mean more than their dtype says.
    const auto is_number = [](const PartShape& part) {
      const std::optional<Number> number = number_named(part.dtype);
      return number && (bytes_of(*number) > 1 || !part.scales.empty());
    };
    const bool numbers = is_number(sent) && is_number(held);
    const bool converts = numbers && receiver_.converts;
    const char* const other_way = numbers ? ", or give the receiver convert=True"
                                  : receiver_.converts
                                      ? "; convert takes bfloat16, float16, and FP8 that has scales"
                                      : "";
    if (sent.dtype != held.dtype && !converts) {
      return differs("dtype", printable(sent.dtype), printable(held.dtype), place(),
                     fmt::format("start both with the same KV dtype{}", other_way));
    }
    const bool scaled = !sent.scales.empty() || !held.scales.empty();
    for (const Range layers :
         scaled && !converts ? sent.layers.without(sent.layers.without(held.layers)) : RangeSet()) {
      for (int32_t layer = layers.begin; layer < layers.end; ++layer) {
        if (sent.scale_in(layer) == held.scale_in(layer)) continue;
        return differs("scale", sent.scale_in(layer), held.scale_in(layer),
                       fmt::format(" in layer {}{}", layer, place()),
                       fmt::format("start both with the same scales{}", other_way));
      }
    }
    const auto width = [&](const PartShape& part) {
      return converts ? bytes_of(*number_named(part.dtype)) : 1;
    };
    if (sent.head_bytes * width(held) != held.head_bytes * width(sent) ||
        sent.head_bytes % width(sent) != 0) {
      return differs("head size", fmt::format("{} bytes", sent.head_bytes),
                     fmt::format("{} bytes", held.head_bytes), place(),
                     "check the model and which axes are head and dim");
    }
    if (sent.total_heads != held.total_heads) {
      return differs("total_heads", sent.total_heads, held.total_heads, place(),
                     "give every rank the number of KV heads of the whole model");
    }
    return std::nullopt;
  }

  const Shard& sender_;
  const Shard& receiver_;
};

}  // namespace

std::optional<Failure> find_mismatch(const Shard& sender, const Shard& receiver) {
  return Comparison(sender, receiver).run();
}

Failure token_count_mismatch(const Shard& sender, const Shard& receiver, std::string_view group,
                             int64_t sent, int64_t reserved) {
  const Comparison comparison(sender, receiver);
  return comparison.differs("token count", sent, reserved, comparison.in_group(group),
                            "give both one slot for each token of the whole prompt");
}

std::optional<Failure> find_version_mismatch(const Hello& hello) {
  if (hello.version == kVersion) return std::nullopt;
  return Failure{ErrorCode::kMismatch,
                 fmt::format("protocol version differs: one end speaks version {}, the other "
                             "version {}; upgrade the older kvferry",
                             hello.version, kVersion)};
}

std::optional<Failure> find_count_mismatch(const Shard& sender, const Shard& receiver,
                                           const Want& want, int64_t sent) {
  if (sent >= want.min_tokens() && sent <= want.num_tokens) return std::nullopt;
  if (want.spare_tokens == 0 || sent > want.num_tokens)
    return token_count_mismatch(sender, receiver, want.group, sent, want.num_tokens);
  return Failure{ErrorCode::kMismatch,
                 fmt::format("{} sends {} tokens{}, but {} has min_tokens={}", sender.name(), sent,
                             Comparison(sender, receiver).in_group(want.group), receiver.name(),
                             want.min_tokens())};
}

std::optional<Failure> find_prefix_mismatch(const Shard& sender, const std::vector<Want>& offered,
                                            const Shard& receiver, const std::vector<Want>& wants) {
  // A recurrent state has one slot, which stands for all tokens and for no prefix of them.
  const bool has_prefixes = std::ranges::all_of(
      offered, [&](const Want& one) { return one.num_tokens == offered.front().num_tokens; });
  for (const Want& held : offered) {
    const Want* const want = find_want(wants, held.group);
    if (want == nullptr || want->num_tokens == held.num_tokens ||
        (want->num_tokens < held.num_tokens && has_prefixes))
      continue;
    return Failure{ErrorCode::kMismatch,
                   fmt::format("{} fetches {} tokens{}, but {} has published {}{}", receiver.name(),
                               want->num_tokens, Comparison(sender, receiver).in_group(held.group),
                               sender.name(), held.num_tokens,
                               want->num_tokens > held.num_tokens
                                   ? ""
                                   : "; an offer whose groups differ in length has no prefixes")};
  }
  return std::nullopt;
}

std::optional<Failure> find_rank_mismatch(const Shard& a, const Shard& b) {
  const auto differs = [&](const char* field, const auto& first, const auto& second) {
    return Failure{ErrorCode::kMismatch,
                   fmt::format("{} differs within one instance: {} has {}, {} has {}", field,
                               a.name(), first, b.name(), second)};
  };
  if (a.tp_size != b.tp_size) return differs("tp_size", a.tp_size, b.tp_size);
  if (a.cp_size != b.cp_size) return differs("cp_size", a.cp_size, b.cp_size);
  const auto same_layers = [](const GroupShape& one, const GroupShape& other) {
    return one.name == other.name && one.layers() == other.layers();
  };
  if (a.cp_rank != b.cp_rank && share_planes(a, b) &&
      !std::ranges::equal(a.groups, b.groups, same_layers))
    return differs("the set of layers", a.layers().to_string(), b.layers().to_string());
  return std::nullopt;
}

}  // namespace kvferry::core
