#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kvferry/device.h"
#include "kvferry/export.h"

namespace kvferry {

namespace core {
class Pool;
}

/// One part of one layer. Strides are in bytes. The bytes of one head of one token are contiguous,
/// at `base + slot / page_size * page_stride + slot % page_size * token_stride + head *
/// head_stride`, where `head` counts this rank's heads from 0.
struct Plane {
  void* base = nullptr;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
};

/// One kind of state that the layers keep per token: "k", "v", "latent", a scale, an indexer key.
struct Part {
  std::string name;
  /// Compared between the sides. Use torch's names, as Python does: "bfloat16".
  std::string dtype;
  int64_t head_bytes = 0;
  /// Heads on this rank.
  int heads = 1;
  /// Heads in the whole model; 0 means `heads * tp_size`. Data that is the same on every
  /// tensor-parallel rank, such as MLA's, has one head of one.
  int total_heads = 0;
  int64_t page_size = 1;
  int64_t num_pages = 0;
  /// By global layer number. A layer without this part has no entry.
  std::map<int, Plane> planes = {};
  /// A stored value times its scale is the real one. One for all planes, or one for each in order.
  std::vector<float> scales = {};
};

/// One rank's pool, and its place in the model.
///
/// Rank `r` holds the heads from `r * total_heads / tp_size` up to the next rank's first, and at
/// least one.
struct CacheLayout {
  Device device = Device::host();
  std::vector<Part> parts = {};
  int tp_rank = 0;
  int tp_size = 1;
  /// Layers in the whole model; 0 means that this rank holds the last one.
  int total_layers = 0;
  /// Must be equal on both sides. For what a dtype does not say, such as a packed encoding. A
  /// part with a one-byte dtype needs this or `scales` to be sent or received.
  std::string format = {};
  /// Kept alive for as long as anything may touch the pool.
  std::shared_ptr<void> owner = {};
  /// Context parallelism: ranks that differ only in `cp_rank` hold different tokens. Each gives
  /// slots for the whole prompt, negative for the tokens that it does not hold.
  int cp_rank = 0;
  int cp_size = 1;
};

/// A pool of pages and its ledger, which lets many transfers read a slot or one write it. Copies
/// share both, and caches over the same memory keep out of each other's slots too. Safe to use from
/// any thread.
class KVFERRY_API KvCache {
 public:
  /// Throws std::invalid_argument, naming the field, if the layout is inconsistent.
  explicit KvCache(CacheLayout layout);

  /// The layout as given, with its defaults filled in.
  const CacheLayout& layout() const;
  /// Slots that every part has room for.
  int64_t num_slots() const;
  /// Slots that pending transfers are reading or writing.
  int64_t claimed_slots() const;

 private:
  friend class core::Pool;
  std::shared_ptr<core::Pool> pool_;
};

/// The caches of a hybrid model by group name. A lone cache is the group "kv".
using CacheGroups = std::map<std::string, KvCache>;

}  // namespace kvferry
