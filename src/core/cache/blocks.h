#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "core/cache/token_set.h"

namespace kvferry::core {

/// The slots of some tokens in order, as blocks of consecutive slots: pages, or at worst single
/// tokens. Copies and slices share the table, so all work on it follows the blocks.
class Blocks {
 public:
  Blocks() = default;
  /// A block for each token.
  Blocks(std::vector<int32_t> slots);  // NOLINT(google-explicit-constructor)
  /// Token `i` has place `(offset + i) % block_tokens` of block `(offset + i) / block_tokens`.
  /// `starts` has each block's first slot, or a negative number if its tokens have none.
  Blocks(std::vector<int32_t> starts, int32_t block_tokens, int32_t offset, int32_t size);

  int32_t size() const { return size_; }
  int32_t block_tokens() const { return block_tokens_; }
  int32_t offset() const { return first_ % block_tokens_; }
  std::span<const int32_t> starts() const;

  /// -1 if the token has no slot.
  int32_t operator[](int32_t position) const {
    const int32_t start = (*starts_)[(first_ + position) / block_tokens_];
    return start < 0 ? -1 : start + (first_ + position) % block_tokens_;
  }
  Blocks slice(Range positions) const;
  /// Whether every token has a slot, and all lie below `num_slots`.
  bool all_below(int64_t num_slots) const;
  /// The first position at which two of one size differ, or that size.
  int32_t first_difference(const Blocks& other) const;

  /// Calls `visit(position, slots)` for each block that has slots.
  template <typename Visit>
  void for_each_block(Visit visit) const {
    int32_t position = 0;
    int32_t skipped = offset();
    for (const int32_t start : starts()) {
      const int32_t count = std::min(block_tokens_ - skipped, size_ - position);
      if (start >= 0) visit(position, Range{start + skipped, start + skipped + count});
      position += count;
      skipped = 0;
    }
  }

  /// The positions that have a slot, counted from `first_token`.
  TokenSet present(int32_t first_token) const;
  std::vector<int32_t> expanded() const;
  /// In order. A page may be named more than once.
  std::vector<int32_t> pages(int32_t page_size) const;

 private:
  std::shared_ptr<const std::vector<int32_t>> starts_;
  int32_t block_tokens_ = 1;
  int32_t first_ = 0;
  int32_t size_ = 0;
};

/// The slots of one group of a request, as far as they have been named.
class SlotTable {
 public:
  SlotTable() = default;
  SlotTable(int32_t first_token, const Blocks& slots) { add(first_token, slots); }

  /// Tokens that were named before keep their slots. Returns the slots of the others.
  std::vector<Blocks> add(int32_t first_token, const Blocks& slots);

  /// One more than the last token.
  int32_t size() const { return size_; }
  const RangeSet& named() const { return named_; }
  const TokenSet& present() const { return present_; }
  /// By first token.
  const std::map<int32_t, Blocks>& segments() const { return segments_; }

  /// They have all been named. A range that was named in one go costs nothing.
  Blocks select(const TokenSet& tokens) const;

 private:
  std::map<int32_t, Blocks> segments_;
  RangeSet named_;
  TokenSet present_;
  int32_t size_ = 0;
};

}  // namespace kvferry::core
