#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "bench/pattern.h"
#include "bench/scenario.h"
#include "gpu/device.h"
#include "kvferry/cache.h"

namespace kvferry::bench {

using SlotList = std::vector<int32_t>;

/// `tokens` rounded up to whole pages.
constexpr int64_t whole_pages(int64_t tokens, int page_size) {
  return (tokens + page_size - 1) / page_size * page_size;
}

/// The pages of a request whose tokens fill them in order.
std::vector<int32_t> block_table(const SlotList& slots, int page_size);

/// The start of a file of real KV. Throws std::runtime_error if it is unreadable or too short.
std::vector<uint64_t> read_sample(const std::string& path);

/// GPU memory made of many small mappings of the virtual memory API.
gpu::Buffer expandable_buffer(Device device, size_t bytes);

/// One rank's pages, which it can fill with a request's pattern and check against it. Calls return
/// when the work is done.
class Pool {
 public:
  /// `num_slots` are shared among the side's context-parallel ranks.
  Pool(const Shape& shape, const Side& side, int rank, int64_t num_slots, Device device);

  /// The same memory as the engine sees it.
  CacheLayout layout() const;

  std::span<std::byte> bytes() const { return {memory_.data(), memory_.size()}; }
  const gpu::Buffer& memory() const { return memory_; }

  /// From now on, requests are cut from this in place of hashes.
  void use_sample(std::span<const uint64_t> words);

  /// Gives each request pages of its own, as if the pool were empty.
  std::vector<SlotList> place(std::span<const int64_t> tokens, uint64_t seed) const;

  void fill(uint64_t request, const SlotList& slots);
  /// Throws std::runtime_error unless every byte at the slots is the request's.
  void verify(uint64_t request, const SlotList& slots);

 private:
  enum class Sweep { kFill, kCountWrongWords };
  uint64_t sweep(Sweep kind, uint64_t request, const SlotList& slots);
  int cp_rank() const { return rank_ / (side_.tp * side_.pp); }
  int64_t head_bytes() const { return shape_.head_bytes / (side_.values == Values::kFp8 ? 2 : 1); }

  Shape shape_;
  Side side_;
  int rank_;
  Device device_;
  PoolArray array_;
  gpu::Buffer memory_;
  gpu::Buffer sample_;
  // On a GPU only.
  gpu::Buffer gpu_slots_;
  gpu::Buffer gpu_count_;
  std::optional<gpu::OwnedStream> stream_;
};

/// One contiguous allocation that holds a request's pattern.
gpu::Buffer random_bytes(const Shape& shape, int64_t tokens, Device device,
                         Values values = Values::kAnyBits);

}  // namespace kvferry::bench
