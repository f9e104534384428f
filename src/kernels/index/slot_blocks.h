#pragma once

#include <cstdint>

#include "kernels/index/divisor.h"
#include "kernels/index/routes.h"

// How a transfer's slots reach its copies: as the block table that the caller gave.

namespace kvferry::kernels {

/// A slot for each token, in blocks of consecutive slots. They have been checked.
struct SlotBlocks {
  /// Token `i` has slot `i`.
  SlotBlocks() = default;
  /// The first token lies `skipped` into its block.
  // NOLINTNEXTLINE(google-explicit-constructor): a list of slots is blocks of one
  SlotBlocks(const int32_t* table, int32_t tokens_each = 1, int32_t skipped = 0)
      : starts(table), block_tokens(tokens_each), offset(skipped) {}

  KVFERRY_HOST_DEVICE int32_t operator[](uint32_t token) const {
    if (starts == nullptr) return static_cast<int32_t>(token);
    const uint32_t place = token + offset;
    const uint32_t block = place / block_tokens;
    return starts[block] + static_cast<int32_t>(place - block * block_tokens.value());
  }

  /// How many tokens have consecutive slots for certain, from this one on.
  uint32_t run_from(uint32_t token) const {
    return starts == nullptr ? kMaxSlots : block_tokens.value() - (token + offset) % block_tokens;
  }

  /// The entries of `starts` that so many tokens have.
  int64_t count(int64_t tokens) const {
    return starts == nullptr ? 0 : divide_up(offset + tokens, block_tokens.value());
  }

  /// The same table, in another memory.
  SlotBlocks at(const int32_t* copy) const {
    SlotBlocks moved = *this;
    if (starts != nullptr) moved.starts = copy;
    return moved;
  }

  /// Each block's first slot.
  const int32_t* starts = nullptr;
  Divisor block_tokens;
  uint32_t offset = 0;
};

struct BlockRoutes {
  SlotBlocks source;
  SlotBlocks destination;

  KVFERRY_HOST_DEVICE Route operator()(int32_t token) const {
    return {source[token], destination[token]};
  }
};

}  // namespace kvferry::kernels
