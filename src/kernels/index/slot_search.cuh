#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernels/index/routes.h"

namespace kvferry::kernels::cuda {

/// A block's search for slots of its own, one a thread, in a stretch of a list. The slots are in a
/// hash table in shared memory, behind a filter of bits that turns nearly all others away.
class SlotSearch {
 public:
  static constexpr int kMaxThreads = 1024;
  /// The entries of the list that a thread reads at a time.
  static constexpr int kSteps = 8;
  static constexpr int32_t kNone = -1;

  /// For a block with up to so many slots. A sparse table lets little through its filter.
  static uint32_t size_bits(int64_t slots) {
    const auto entries = static_cast<uint32_t>(std::min<int64_t>(16 * slots, 2 * kMaxThreads));
    return std::bit_width(entries - 1);
  }

  struct Entry {
    int32_t slot;
    /// The last token that was found to have the slot, or kNone.
    int32_t last;
  };

  struct Table {
    Entry entries[2 * kMaxThreads];
    uint2 filter[2 * kMaxThreads];
  };

  /// The whole block makes it, which touches only shared memory.
  __device__ SlotSearch(Table& table, uint32_t size_bits)
      : entries_(table.entries),
        filter_(reinterpret_cast<uint32_t*>(table.filter)),
        size_bits_(size_bits) {
    for (uint32_t at = threadIdx.x; at <= mask(); at += blockDim.x) {
      table.entries[at] = {kNone, kNone};
      table.filter[at] = {};
    }
    __syncthreads();
  }

  /// The whole block looks at tokens `first` to `end` of a list that is not the identity, and in
  /// which no slot counts from the end. `own()` gives a thread's slot, if it is not negative, and a
  /// token that is known to have it. Returns the number of that slot's entry, or kNone.
  template <class Own>
  __device__ __forceinline__ int32_t run(const Indices& list, uint32_t first, uint32_t end,
                                         Own own) {
    const uint32_t stride = kSteps * blockDim.x;
    uint32_t token = first + threadIdx.x;
    Words next = read(list, token, end);
    const Entry wanted = own();
    const int32_t entry = wanted.slot >= 0 ? add(wanted) : kNone;
    __syncthreads();
    for (; token < end; token += stride) {
      const Words words = next;
      next = read(list, token + stride, end);
      uint32_t passed = 0;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        passed |= (filter_word(words.low[step]) >> words.low[step] % 32 & 1) << step;
      }
      if (passed == 0) continue;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (passed >> step & 1) note(list, words.low[step], token + step * blockDim.x);
      }
    }
    __syncthreads();
    return entry;
  }

  __device__ Entry operator[](int32_t entry) const { return entries_[entry]; }

 private:
  /// The low halves of indices, which are enough to rule them out.
  struct Words {
    uint32_t low[kSteps];
  };

  __device__ static Words read(const Indices& list, uint32_t token, uint32_t end) {
    const uint32_t spacing = static_cast<uint32_t>(list.stride) << list.is_int64;
    Words words;
#pragma unroll
    for (int step = 0; step < kSteps; ++step, token += blockDim.x) {
      const uint32_t* word = static_cast<const uint32_t*>(list.data) + uint64_t{token} * spacing;
      words.low[step] = token < end ? __ldcg(word) : ~0U;
    }
    return words;
  }

  __device__ uint32_t mask() const { return (1U << size_bits_) - 1; }
  __device__ uint32_t home(uint32_t slot) const { return slot * 0x9e3779b1U >> (32 - size_bits_); }
  /// A page's slots share a word, so a warp that reads them meets no bank conflict.
  __device__ uint32_t& filter_word(uint32_t slot) const {
    return filter_[slot / 32 & (2 * mask() + 1)];
  }

  __device__ int32_t add(Entry wanted) {
    atomicOr(&filter_word(wanted.slot), 1U << wanted.slot % 32);
    for (uint32_t at = home(wanted.slot);; at = (at + 1) & mask()) {
      const int32_t found = atomicCAS(&entries_[at].slot, kNone, wanted.slot);
      if (found != kNone && found != wanted.slot) continue;
      atomicMax(&entries_[at].last, wanted.last);
      return static_cast<int32_t>(at);
    }
  }

  __device__ void note(const Indices& list, uint32_t low, uint32_t token) {
    for (uint32_t at = home(low); entries_[at].slot != kNone; at = (at + 1) & mask()) {
      if (static_cast<uint32_t>(entries_[at].slot) != low) continue;
      if (list[token] == low) atomicMax(&entries_[at].last, static_cast<int32_t>(token));
      return;
    }
  }

  Entry* entries_;
  uint32_t* filter_;
  uint32_t size_bits_;
};

}  // namespace kvferry::kernels::cuda
