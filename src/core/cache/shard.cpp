#include "core/cache/shard.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/limits.h"
#include "base/require.h"
#include "base/text.h"
#include "core/cache/pool.h"

namespace kvferry::core {
namespace {

template <typename Named>
const Named* find_named(const std::vector<Named>& items, std::string_view name) {
  const auto it = std::find_if(items.begin(), items.end(),
                               [&](const Named& item) { return item.name == name; });
  return it == items.end() ? nullptr : &*it;
}

template <typename Named>
void check_sorted_names(std::string_view what, const std::vector<Named>& items) {
  for (size_t i = 0; i < items.size(); ++i) {
    check_name(fmt::format("the name of a {}", what), items[i].name);
    KVFERRY_REQUIRE(i == 0 || items[i - 1].name < items[i].name, "{} {} is given twice", what,
                    quote(items[i].name));
  }
}

std::map<PlaneId, PlaneId> find_aliases(const GroupShape& group, const CacheLayout& layout) {
  std::map<PlaneId, PlaneId> aliases;
  std::multimap<const void*, std::pair<const Part*, PlaneId>> firsts;  // by address
  for (int32_t index = 0; index < std::ssize(group.parts); ++index) {
    const Part& part = *std::ranges::find(layout.parts, group.parts[index].name, &Part::name);
    for (const auto& [layer, plane] : part.planes) {
      auto [first, end] = firsts.equal_range(plane.base);
      for (; first != end; ++first) {
        const auto& [other, id] = first->second;
        if (is_same_plane(part, plane, *other, other->planes.at(id.layer))) break;
      }
      if (first != end) {
        aliases[{index, layer}] = first->second.second;
      } else {
        firsts.insert({plane.base, {&part, {index, layer}}});
      }
    }
  }
  return aliases;
}

/// What such bytes stand for depends on scales and encodings that a dtype does not name.
bool is_one_byte(std::string_view dtype) {
  return std::ranges::any_of(std::array{"int8", "uint8", "bool", "float8", "float4", "fp8", "fp4"},
                             [&](std::string_view prefix) { return dtype.starts_with(prefix); });
}

}  // namespace

float PartShape::scale_in(int32_t layer) const {
  if (scales.size() <= 1) return scales.empty() ? 1 : scales.front();
  return scales[layers.within({0, layer}).count()];
}

RangeSet GroupShape::layers() const {
  RangeSet all;
  for (const PartShape& part : parts) {
    for (const Range range : part.layers) all.add(range);
  }
  return all;
}

const PartShape* GroupShape::find(std::string_view part) const { return find_named(parts, part); }

std::optional<std::pair<PlaneId, PlaneId>> GroupShape::find_unshared(
    const GroupShape& other) const {
  const auto memory_of = [&](PlaneId theirs) -> std::optional<PlaneId> {
    const PartShape* const part = find(other.parts[theirs.part].name);
    if (part == nullptr || !part->layers.contains({theirs.layer, theirs.layer + 1})) return {};
    const PlaneId own{static_cast<int32_t>(part - parts.data()), theirs.layer};
    return aliases.contains(own) ? aliases.at(own) : own;
  };
  for (const auto& [alias, first] : other.aliases) {
    if (memory_of(alias) != memory_of(first)) return std::pair(first, alias);
  }
  return std::nullopt;
}

RangeSet Shard::layers() const {
  RangeSet all;
  for (const GroupShape& group : groups) {
    for (const Range range : group.layers()) all.add(range);
  }
  return all;
}

int32_t Shard::total_layers() const {
  int32_t total = 0;
  for (const GroupShape& group : groups) total = std::max(total, group.total_layers);
  return total;
}

const GroupShape* Shard::find(std::string_view group) const { return find_named(groups, group); }

std::string Shard::name() const {
  std::string text = printable(instance);
  if (tp_size > 1) text += fmt::format("/tp{}", tp_rank);
  if (cp_size > 1) text += fmt::format("/cp{}", cp_rank);
  const Range held = layers().bounds();
  if (!alone && held.size() < total_layers()) text += "/layers " + RangeSet(held).to_string();
  return text;
}

Range heads_of(int32_t tp_rank, int32_t tp_size, int32_t total_heads) {
  const int32_t first = tp_rank * total_heads / tp_size;
  return {first, std::max(first + 1, (tp_rank + 1) * total_heads / tp_size)};
}

GroupShape shape_of(std::string name, const CacheLayout& layout) {
  GroupShape group{
      std::move(name), layout.format, layout.total_layers, layout.device.is_cuda(), {}};
  for (const Part& part : layout.parts) {
    if (part.planes.empty()) continue;
    PartShape shape{part.name, part.dtype, part.head_bytes, part.total_heads, {}, part.scales};
    for (const auto& [layer, plane] : part.planes) {
      KVFERRY_REQUIRE(layer >= 0 && layer < kMaxLayers, "layer {} is not between 0 and {}", layer,
                      kMaxLayers - 1);
      shape.layers.add({layer, layer + 1});
    }
    group.parts.push_back(std::move(shape));
  }
  std::sort(group.parts.begin(), group.parts.end(),
            [](const PartShape& a, const PartShape& b) { return a.name < b.name; });
  group.aliases = find_aliases(group, layout);
  return group;
}

Shard describe(const CacheGroups& caches, Role role, NodeId id, std::string model,
               std::string instance) {
  KVFERRY_REQUIRE(!caches.empty(), "at least one cache is needed");
  KVFERRY_REQUIRE(!model.empty(),
                  "model is required: name the weights, or two models of one shape would "
                  "exchange caches");
  const CacheLayout& first = caches.begin()->second.layout();
  const bool alone = instance.empty();
  if (alone)
    instance = std::array{"prefill-", "decode-", "node-"}[number(role)] + to_hex(id).substr(0, 10);

  Shard shard{role, std::move(model), std::move(instance), alone, first.tp_rank, first.tp_size,
              {},   first.cp_rank,    first.cp_size};
  for (const auto& [name, cache] : caches) {
    const CacheLayout& layout = cache.layout();
    KVFERRY_REQUIRE(layout.tp_rank == first.tp_rank && layout.tp_size == first.tp_size,
                    "group {} is tp_rank {} of {}, but group {} is tp_rank {} of {}", quote(name),
                    layout.tp_rank, layout.tp_size, quote(caches.begin()->first), first.tp_rank,
                    first.tp_size);
    KVFERRY_REQUIRE(layout.cp_rank == first.cp_rank && layout.cp_size == first.cp_size,
                    "group {} is cp_rank {} of {}, but group {} is cp_rank {} of {}", quote(name),
                    layout.cp_rank, layout.cp_size, quote(caches.begin()->first), first.cp_rank,
                    first.cp_size);
    for (const PartShape& part : shard.groups.emplace_back(shape_of(name, layout)).parts) {
      KVFERRY_REQUIRE(!layout.format.empty() || !part.scales.empty() || !is_one_byte(part.dtype),
                      "format is required: part {} is {}, which does not say what its bytes mean; "
                      "name the encoding and its scales, alike on both sides, or give `scales`",
                      quote(part.name), printable(part.dtype));
    }
    Pool::of(cache).check_unmoved();
    if (plays(role, Role::kReceiver)) Pool::of(cache).check_writable();
  }
  check_shard(shard);

  // Layers with gaps are a hybrid model's; an unbroken run short of the whole is a pipeline stage.
  const RangeSet layers = shard.layers();
  const bool stage = layers.contains(layers.bounds()) && layers.count() < shard.total_layers();
  KVFERRY_REQUIRE(!alone || (shard.tp_size == 1 && shard.cp_size == 1 && !stage),
                  "instance is required: this is one of several ranks (tp_size {}, cp_size {}, {} "
                  "of {} layers), "
                  "and they must share a name",
                  shard.tp_size, shard.cp_size, layers.count(), shard.total_layers());
  return shard;
}

void check_name(std::string_view what, std::string_view name) {
  KVFERRY_REQUIRE(name.size() <= kMaxNameBytes, "{} is {} bytes long; the limit is {}", what,
                  name.size(), kMaxNameBytes);
}

void check_rank(std::string_view kind, int32_t rank, int32_t size) {
  KVFERRY_REQUIRE(size > 0 && size <= kMaxTpSize, "{}_size {} is not between 1 and {}", kind, size,
                  kMaxTpSize);
  KVFERRY_REQUIRE(rank >= 0 && rank < size, "{0}_rank {1} is out of range for {0}_size {2}", kind,
                  rank, size);
}

void check_shape(const GroupShape& group) {
  check_name("format", group.format);
  KVFERRY_REQUIRE(!group.parts.empty(), "a cache needs at least one layer with one part");
  KVFERRY_REQUIRE(group.total_layers > 0 && group.total_layers <= kMaxLayers,
                  "total_layers {} is not between 1 and {}", group.total_layers, kMaxLayers);
  check_sorted_names("part", group.parts);
  for (const PartShape& part : group.parts) {
    check_name("dtype", part.dtype);
    KVFERRY_REQUIRE(part.head_bytes > 0 && part.head_bytes <= kMaxHeadBytes,
                    "part {} has heads of {} bytes; they must have 1 to {}", quote(part.name),
                    part.head_bytes, kMaxHeadBytes);
    KVFERRY_REQUIRE(part.total_heads > 0 && part.total_heads <= kMaxHeads,
                    "part {}: total_heads {} is not between 1 and {}", quote(part.name),
                    part.total_heads, kMaxHeads);
    KVFERRY_REQUIRE(!part.layers.empty(), "part {} is in no layer", quote(part.name));
    KVFERRY_REQUIRE(part.layers.bounds().end <= group.total_layers,
                    "layer {} is out of range for total_layers {}", part.layers.bounds().end - 1,
                    group.total_layers);
    KVFERRY_REQUIRE(part.scales.size() <= 1 || std::ssize(part.scales) == part.layers.count(),
                    "part {} has {} scales; it needs one, or one for each of its {} layers",
                    quote(part.name), part.scales.size(), part.layers.count());
    for (const float scale : part.scales) {
      KVFERRY_REQUIRE(scale > 0 && std::isfinite(scale),
                      "part {} has a scale of {}; it must be positive and finite", quote(part.name),
                      scale);
    }
  }
  for (const auto& [alias, first] : group.aliases) {
    for (const PlaneId plane : {alias, first}) {
      KVFERRY_REQUIRE(plane.part >= 0 && plane.part < std::ssize(group.parts) && plane.layer >= 0 &&
                          plane.layer < group.total_layers,
                      "a shared plane is out of range");
    }
  }
}

void check_shard(const Shard& shard) {
  check_name("model", shard.model);
  check_name("instance", shard.instance);
  check_rank("tp", shard.tp_rank, shard.tp_size);
  check_rank("cp", shard.cp_rank, shard.cp_size);
  KVFERRY_REQUIRE(!shard.groups.empty() && shard.groups.size() <= kMaxGroups,
                  "there are {} groups; there must be 1 to {}", shard.groups.size(), kMaxGroups);
  check_sorted_names("group", shard.groups);
  size_t parts = 0;
  size_t planes = 0;
  for (const GroupShape& group : shard.groups) {
    check_shape(group);
    parts += group.parts.size();
    for (const PartShape& part : group.parts) planes += static_cast<size_t>(part.layers.count());
  }
  KVFERRY_REQUIRE(parts <= kMaxParts, "there are {} parts; the limit is {}", parts, kMaxParts);
  KVFERRY_REQUIRE(planes <= kMaxPlanes, "there are {} planes; the limit is {}", planes, kMaxPlanes);
}

bool overlap(const Shard& a, const Shard& b) {
  return a.cp_rank == b.cp_rank && share_planes(a, b);
}

bool share_planes(const Shard& a, const Shard& b) {
  if (a.tp_rank != b.tp_rank) return false;
  return std::any_of(a.groups.begin(), a.groups.end(), [&](const GroupShape& group) {
    const GroupShape* const other = b.find(group.name);
    if (other == nullptr) return false;
    const RangeSet layers = group.layers();
    return layers.without(other->layers()) != layers;
  });
}

}  // namespace kvferry::core
