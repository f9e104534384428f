#pragma once

#include <cstdint>
#include <vector>

#include "kernels/index/slot_blocks.h"

namespace kvferry::kernels {

/// A list of slots as a table of the largest blocks, of 64 tokens at most, that it can have.
class BlockTable {
 public:
  BlockTable() = default;
  explicit BlockTable(const std::vector<int32_t>& slots) {
    for (block_tokens_ = 64; !slots.empty(); --block_tokens_) {
      offset_ = slots.front() < 0 ? 0 : slots.front() % block_tokens_;
      if (take(slots)) break;
    }
  }

  /// The identity, if the list was empty.
  SlotBlocks view() const {
    return starts_.empty() ? SlotBlocks() : SlotBlocks(starts_.data(), block_tokens_, offset_);
  }

 private:
  bool take(const std::vector<int32_t>& slots) {
    starts_.clear();
    for (int32_t place = offset_; const int32_t slot : slots) {
      const int32_t start = slot - place % block_tokens_;
      if (place++ % block_tokens_ == 0 || starts_.empty()) starts_.push_back(start);
      if (start != starts_.back() || (start < 0 && block_tokens_ > 1)) return false;
    }
    return true;
  }

  std::vector<int32_t> starts_;
  int32_t block_tokens_ = 1;
  int32_t offset_ = 0;
};

}  // namespace kvferry::kernels
