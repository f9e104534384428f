#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/portable.h"
#include "kvferry/device.h"

// The benchmarks' data: every 8-byte word is a hash of (request, layer, part, global head, token,
// offset), or comes from a sample of real KV. Addresses are worked out here from indices, without
// the strides or the code under test.

namespace kvferry::bench {

/// What a pool's numbers are.
enum class Values {
  kAnyBits,     ///< Nominally bf16.
  kInFp8Range,  ///< bf16 from 2^-7 to 2^9, so that their FP8 values differ too.
  kFp8,         ///< Those as e4m3 with kFp8Scale, which makes a word 4 bytes long.
};

/// No power of two, which would spare a conversion its division.
inline constexpr float kFp8Scale = 0.75F;

/// One rank's pool: the array [layer][part][page][token][head][word] or, with `heads_first`,
/// [layer][part][page][head][token][word].
struct PoolArray {
  void* words = nullptr;
  int first_layer = 0;
  int layers = 0;
  int parts = 0;
  int first_head = 0;
  int heads = 0;
  int head_words = 0;
  int page_size = 0;
  int64_t pages = 0;
  bool heads_first = false;
  Values values = Values::kAnyBits;
};

/// Real KV, taken as a ring of heads. Each plane of each request begins somewhere else in it, and
/// follows it token by token.
struct SampleRing {
  const uint64_t* words = nullptr;
  uint64_t heads = 0;
  int heads_per_token = 0;
};

/// One request in a pool. The slots and the sample lie in the same memory as the pool. A token
/// with a negative slot is another rank's.
struct Pattern {
  PoolArray pool;
  const int32_t* slots = nullptr;
  int tokens = 0;
  uint64_t request = 0;
  SampleRing sample = {};
};

/// The finaliser of SplitMix64.
KVFERRY_HOST_DEVICE uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

/// A bf16 that is a number, over kFp8Scale, as e4m3: to nearest even, and at most 448.
KVFERRY_HOST_DEVICE uint32_t to_fp8(uint32_t bf16) {
  uint32_t bits = (bf16 & 0x7fff) << 16;
  float magnitude = 0;
  memcpy(&magnitude, &bits, sizeof bits);
  magnitude /= kFp8Scale;
  memcpy(&bits, &magnitude, sizeof bits);

  // In float's bias, 121 is the least exponent of a normal e4m3.
  const uint32_t exponent = bits >> 23;
  const uint32_t dropped = exponent >= 121 ? 20 : exponent >= 116 ? 141 - exponent : 26;
  const uint32_t exact = exponent >= 121 ? bits - (120U << 23) : (bits & 0x7fffff) | 0x800000;
  const uint32_t code = (exact + (1U << (dropped - 1)) - 1 + (exact >> dropped & 1)) >> dropped;
  return (bf16 >> 8 & 0x80) | (code < 0x7e ? code : 0x7e);
}

/// Where one head of one token lies, and what it should hold.
struct PatternHead {
  void* pool;
  int64_t first_word;
  Values values;
  uint64_t key;
  const uint64_t* sample;

  KVFERRY_HOST_DEVICE void fill(int word) const {
    if (values == Values::kFp8) {
      at<uint32_t>(word) = as_fp8(word);
    } else {
      at<uint64_t>(word) = as_bf16(word);
    }
  }

  KVFERRY_HOST_DEVICE bool is_wrong(int word) const {
    return values == Values::kFp8 ? at<uint32_t>(word) != as_fp8(word)
                                  : at<uint64_t>(word) != as_bf16(word);
  }

  template <typename Word>
  KVFERRY_HOST_DEVICE Word& at(int word) const {
    return static_cast<Word*>(pool)[first_word + word];
  }

  KVFERRY_HOST_DEVICE uint64_t as_bf16(int word) const {
    if (sample != nullptr) return sample[word];
    const uint64_t hash = mix(key + word);
    return values == Values::kAnyBits ? hash : (hash & 0x87ff87ff87ff87ff) + 0x3c003c003c003c00;
  }

  KVFERRY_HOST_DEVICE uint32_t as_fp8(int word) const {
    const uint64_t four = as_bf16(word);
    uint32_t result = 0;
    for (int i = 0; i < 4; ++i) result |= to_fp8(static_cast<uint16_t>(four >> 16 * i)) << 8 * i;
    return result;
  }
};

/// `plane` and `head` count from this rank's first.
KVFERRY_HOST_DEVICE PatternHead head_of(const Pattern& pattern, int plane, int token, int head) {
  const PoolArray& pool = pattern.pool;
  const int slot = pattern.slots[token];
  const int64_t page = plane * pool.pages + slot / pool.page_size;
  const int offset = slot % pool.page_size;
  const int64_t index = pool.heads_first ? (page * pool.heads + head) * pool.page_size + offset
                                         : (page * pool.page_size + offset) * pool.heads + head;
  const uint64_t global_plane = pool.first_layer * pool.parts + plane;
  const uint64_t global_head = pool.first_head + head;
  const uint64_t seed = mix(pattern.request + 1) ^ global_plane << 48;
  const int64_t first_word = index * pool.head_words;
  const SampleRing& ring = pattern.sample;
  if (ring.words == nullptr) {
    const uint64_t key = mix(seed ^ global_head << 32 ^ static_cast<uint32_t>(token));
    return {pool.words, first_word, pool.values, key, nullptr};
  }
  const uint64_t position =
      (mix(seed) >> 1) + static_cast<uint64_t>(token) * ring.heads_per_token + global_head;
  return {pool.words, first_word, pool.values, 0,
          ring.words + position % ring.heads * pool.head_words};
}

/// Writes the pattern or, given `wrong`, adds to it the number of words that differ.
void sweep_on_host(const Pattern& pattern, uint64_t* wrong);
/// The same as a kernel on the current GPU, where `wrong` lies too.
void sweep_on_gpu(const Pattern& pattern, uint64_t* wrong, Stream stream);

}  // namespace kvferry::bench
