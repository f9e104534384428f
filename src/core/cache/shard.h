#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/cache/ranges.h"
#include "core/types.h"
#include "kvferry/cache.h"

// What a rank tells others about its caches: which layers and heads it holds, and nothing of where
// or in what order. Its size does not depend on the pool's.

namespace kvferry::core {

struct PartShape {
  std::string name;
  std::string dtype;
  int64_t head_bytes = 0;
  int32_t total_heads = 0;
  RangeSet layers;
  /// None, one, or one for each of its layers.
  std::vector<float> scales = {};

  float scale_in(int32_t layer) const;
};

/// A plane of a group. `part` is a position in its parts.
struct PlaneId {
  int32_t part = 0;
  int32_t layer = 0;

  friend auto operator<=>(PlaneId, PlaneId) = default;
};

struct GroupShape {
  std::string name;
  std::string format;
  int32_t total_layers = 0;
  bool on_gpu = false;
  /// Sorted by name.
  std::vector<PartShape> parts;
  /// Each plane that is the very memory of an earlier one, with the first of those.
  std::map<PlaneId, PlaneId> aliases = {};

  /// The layers that have any part.
  RangeSet layers() const;
  const PartShape* find(std::string_view part) const;
  /// Whether this group holds one of two planes that are one in `other`, but not both as one.
  /// Writing its planes to `other` would then lose some.
  std::optional<std::pair<PlaneId, PlaneId>> find_unshared(const GroupShape& other) const;
};

struct Shard {
  Role role{};
  std::string model;
  std::string instance;
  /// Its instance has no other rank, so what it lacks is nowhere to be had.
  bool alone = false;
  int32_t tp_rank = 0;
  int32_t tp_size = 1;
  /// Sorted by name.
  std::vector<GroupShape> groups;
  int32_t cp_rank = 0;
  int32_t cp_size = 1;
  /// As a receiver, it takes other dtypes and scales than its own.
  bool converts = false;

  /// The layers of all groups.
  RangeSet layers() const;
  /// The highest `total_layers` of its groups.
  int32_t total_layers() const;
  const GroupShape* find(std::string_view group) const;
  /// Printable, such as "prefill-0/tp1/layers 16-31".
  std::string name() const;
};

/// The global numbers of the heads that a tensor-parallel rank holds.
Range heads_of(int32_t tp_rank, int32_t tp_size, int32_t total_heads);

GroupShape shape_of(std::string name, const CacheLayout& layout);

/// Describes a rank. Without an `instance`, one is made up from `id`.
Shard describe(const CacheGroups& caches, Role role, NodeId id, std::string model,
               std::string instance);

// These throw std::invalid_argument. A shard that passes, whether a caller's or a peer's, is safe
// to plan with.
void check_name(std::string_view what, std::string_view name);
/// `kind` is "tp" or "cp".
void check_rank(std::string_view kind, int32_t rank, int32_t size);
void check_shape(const GroupShape& group);
void check_shard(const Shard& shard);

/// Whether two ranks of one side hold the same place in the model.
bool overlap(const Shard& a, const Shard& b);
/// The same, whichever tokens they hold.
bool share_planes(const Shard& a, const Shard& b);

}  // namespace kvferry::core
