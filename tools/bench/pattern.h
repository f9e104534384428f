#pragma once

#include <cstdint>

#include "kernels/portable.h"
#include "kvferry/device.h"

// The benchmarks' data: every 8-byte word is a hash of (request, layer, part, global head, token,
// offset), or comes from a sample of real KV. Addresses are worked out here from indices, without
// the strides or the code under test.

namespace kvferry::bench {

/// One rank's pool: the array [layer][part][page][token][head][word] or, with `heads_first`,
/// [layer][part][page][head][token][word].
struct PoolArray {
  uint64_t* words = nullptr;
  int first_layer = 0;
  int layers = 0;
  int parts = 0;
  int first_head = 0;
  int heads = 0;
  int head_words = 0;
  int page_size = 0;
  int64_t pages = 0;
  bool heads_first = false;
};

/// Real KV, taken as a ring of heads. Each plane of each request begins somewhere else in it, and
/// follows it token by token.
struct SampleRing {
  const uint64_t* words = nullptr;
  uint64_t heads = 0;
  int heads_per_token = 0;
};

/// One request in a pool. The slots and the sample lie in the same memory as the pool.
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

/// Where one head of one token lies, and what it should hold.
struct PatternHead {
  uint64_t* words;
  uint64_t key;
  const uint64_t* sample;

  KVFERRY_HOST_DEVICE uint64_t expected(int word) const {
    return sample != nullptr ? sample[word] : mix(key + word);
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
  uint64_t* const words = pool.words + index * pool.head_words;
  const SampleRing& ring = pattern.sample;
  if (ring.words == nullptr) {
    return {words, mix(seed ^ global_head << 32 ^ static_cast<uint32_t>(token)), nullptr};
  }
  const uint64_t position =
      (mix(seed) >> 1) + static_cast<uint64_t>(token) * ring.heads_per_token + global_head;
  return {words, 0, ring.words + position % ring.heads * pool.head_words};
}

/// Writes the pattern or, given `wrong`, adds to it the number of words that differ.
void sweep_on_host(const Pattern& pattern, uint64_t* wrong);
/// The same as a kernel on the current GPU, where `wrong` lies too.
void sweep_on_gpu(const Pattern& pattern, uint64_t* wrong, Stream stream);

}  // namespace kvferry::bench
