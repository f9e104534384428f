#pragma once

#include <cstddef>
#include <optional>

#include "kvferry/cache.h"

namespace kvferry::test {

/// A copy of a host cache in GPU memory that is made of many mappings, as PyTorch's expandable
/// segments are. CUDA IPC cannot export it.
class VirtualPool {
 public:
  /// The image's planes lie in one allocation, which outlives this.
  explicit VirtualPool(const CacheLayout& image);
  ~VirtualPool();
  VirtualPool(const VirtualPool&) = delete;
  VirtualPool& operator=(const VirtualPool&) = delete;

  const KvCache& cache() const { return *cache_; }
  /// Puts new physical memory behind the same addresses, and the image's bytes in it.
  void remap_and_upload();

 private:
  const std::byte* image_ = nullptr;
  size_t image_bytes_ = 0;
  std::byte* base_ = nullptr;
  size_t mapped_bytes_ = 0;
  std::optional<KvCache> cache_;
};

}  // namespace kvferry::test
