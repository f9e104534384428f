#pragma once

#include <cstdint>

#include "kernels/codec/format.h"

// A chunk's checksum is a seed plus a term for each block, so blocks may be summed in any order.
// Within a block it is the NH hash of UMAC, with fixed keys: one multiplication for eight bytes.

namespace kvferry::kernels::codec {

/// The `index`th output of SplitMix64 from `state`: a bijection of either.
KVFERRY_HOST_DEVICE constexpr uint64_t mix(uint64_t state, uint64_t index) {
  uint64_t value = state + (index + 1) * 0x9e3779b97f4a7c15;
  value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
  value = (value ^ value >> 27) * 0x94d049bb133111eb;
  return value ^ value >> 31;
}

/// What is added to each 32-bit word of a block.
struct alignas(64) WordKeys {
  static constexpr uint32_t kCount = kBlockBytes / sizeof(uint32_t);
  uint32_t words[kCount];
};

constexpr WordKeys make_word_keys() {
  WordKeys keys{};
  for (uint32_t i = 0; i < WordKeys::kCount; ++i) keys.words[i] = static_cast<uint32_t>(mix(0, i));
  return keys;
}

/// A block's sum is that of its pairs of words, after a short block is filled up with zeros.
KVFERRY_HOST_DEVICE constexpr uint64_t pair_product(uint32_t first, uint32_t first_key,
                                                    uint32_t second, uint32_t second_key) {
  return uint64_t{first + first_key} * (second + second_key);
}

KVFERRY_HOST_DEVICE constexpr uint64_t block_term(uint64_t block_sum, uint32_t block) {
  return mix(block_sum, block);
}

/// Binds each place in the chunk to its layer, part, head and token, and the whole to its nonce.
uint64_t checksum_seed(const Chunk& chunk);

}  // namespace kvferry::kernels::codec
