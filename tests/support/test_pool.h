#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gpu/device.h"
#include "kvferry/cache.h"
#include "kvferry/transfer.h"
#include "support/model.h"

namespace kvferry::test {

/// By group, one slot for each token of a request. Negative ones are passed over.
using SlotLists = std::map<std::string, std::vector<int32_t>>;

/// The same lists as `send` and `receive` take them.
SlotGroups views_of(const SlotLists& slots);

/// Some of a request's tokens and layers. As it stands, all of them.
struct Portion {
  std::optional<std::string> group = {};
  int first_token = 0;
  int end_token = INT32_MAX;
  std::optional<std::vector<int>> layers = {};
};

/// The oracle: one rank's memory, the KvCaches over it, and an image of what it ought to hold.
///
/// A request's bytes are a hash of (request, layer, part, global head, token, offset). All others,
/// padding and a guard at each end included, are a canary. It works out addresses and the owners of
/// heads by itself. One thread at a time uses it; transfers may run in other slots meanwhile.
class TestPool {
 public:
  /// `seed` shuffles the pages. Groups that have no layer on this rank are left out, and their slot
  /// lists are passed over.
  explicit TestPool(const Model& model, Rank rank = {}, Memory memory = {}, uint64_t seed = 1);

  const CacheGroups& caches() const { return caches_; }
  /// Of a model with one group.
  const KvCache& cache() const { return caches_.begin()->second; }
  const Rank& rank() const { return rank_; }
  /// Those of `layers` that a group has on this rank.
  std::vector<int> held(const std::string& group, const std::vector<int>& layers) const;
  /// The bytes of the cache that these slots hold on this rank.
  int64_t bytes_in(const SlotLists& slots) const;
  int64_t claimed_slots() const;

  /// Takes whole pages, in shuffled order. Throws std::length_error if too few are free.
  SlotLists allocate(const TokenCounts& tokens);
  /// Takes back what `allocate` gave, to give it out again first. The bytes stay.
  void release(const SlotLists& slots);

  /// Writes a request's bytes, as a prefill does. On return they are visible to any stream.
  void fill(std::string_view request, const SlotLists& slots, const Portion& portion = {});
  /// Writes the canary again.
  void wipe(const SlotLists& slots);
  /// Notes that a transfer has brought a request's bytes.
  void expect(std::string_view request, const SlotLists& slots, const Portion& portion = {});
  /// Notes that the slots may hold anything, as after a failed transfer.
  void expect_anything(const SlotLists& slots, const Portion& portion = {});

  /// Compares the whole pool. Empty if it is as expected; else names the first wrong byte.
  std::string first_difference() const;
  /// Compares these slots alone, for when transfers are writing others.
  std::string first_difference(const SlotLists& slots, const Portion& portion = {}) const;

 private:
  /// A plane, as offsets into the one allocation.
  struct Sheet {
    std::string group;
    std::string part;
    int layer = 0;
    std::vector<int> heads;
    int64_t head_bytes = 0;
    int64_t start = 0;
    int64_t page_stride = 0;
    int64_t token_stride = 0;
    int64_t head_stride = 0;
  };

  /// One head of one token.
  struct Cell {
    int64_t offset = 0;
    int64_t bytes = 0;
    /// All that its bytes depend on, but for the request.
    uint64_t key = 0;
  };

  int64_t lay_out(size_t first_sheet, size_t end_sheet, int64_t start);
  void describe(const Model& model);
  int64_t offset_of(const Sheet& sheet, int32_t slot, size_t head) const;
  std::vector<Cell> cells_of(const SlotLists& slots, const Portion& portion) const;
  void imagine(std::string_view request, const std::vector<Cell>& cells);
  void mark(const std::vector<Cell>& cells, bool anything);
  void store(std::vector<Cell> cells);
  std::string compare(const std::vector<Cell>& cells) const;
  std::string name_byte(int64_t offset) const;

  Rank rank_;
  Memory memory_;
  std::vector<Sheet> sheets_;
  gpu::Buffer buffer_;
  std::vector<std::byte> expected_;
  std::vector<uint8_t> anything_;  // by byte; empty until it is needed
  CacheGroups caches_;
  std::map<std::string, std::vector<int32_t>> free_pages_;
};

}  // namespace kvferry::test
