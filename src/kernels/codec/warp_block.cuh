#pragma once

#include <cstdint>

#include "kernels/codec/checksum.h"
#include "kernels/codec/chunk.h"

// One block in the registers of one warp, and its ways to and from global memory. Every function
// here is called by the whole warp.

namespace kvferry::kernels::codec::on_gpu {

inline constexpr uint32_t kWarpSize = 32;
inline constexpr uint32_t kAllLanes = 0xffffffff;
inline constexpr uint32_t kBlockUnits = kBlockBytes / kUnitBytes;
inline constexpr uint32_t kLaneUnits = kBlockUnits / kWarpSize;

__device__ __forceinline__ uint32_t lane_index() { return threadIdx.x % kWarpSize; }

/// A lane's quarter of each 512 bytes, so that accesses are coalesced: `at[step]` is unit
/// `unit_index(step)`. Past the end of a short block there are zeros.
struct Units {
  uint4 at[kLaneUnits];
};

__device__ __forceinline__ uint32_t unit_index(uint32_t step) {
  return step * kWarpSize + lane_index();
}

/// Calls `visit(address, at)` for each word of the unit at `offset` of a piece whose runs are not
/// made of aligned units.
template <class Word, class Visit>
__device__ __forceinline__ void for_each_word(const PieceRows& piece, const SlotBlocks& slots,
                                              uint32_t offset, const Visit& visit) {
#pragma unroll 1
  for (uint32_t at = 0; at < kUnitBytes && offset + at < piece.bytes; at += sizeof(Word)) {
    visit(reinterpret_cast<Word*>(piece.address_of(offset + at, slots)), at);
  }
}

template <class Visit>
__device__ __forceinline__ void for_each_widest_word(const PieceRows& piece,
                                                     const SlotBlocks& slots, uint32_t offset,
                                                     const Visit& visit) {
  if (piece.word_bytes >= sizeof(uint32_t)) {
    for_each_word<uint32_t>(piece, slots, offset, visit);
  } else if (piece.word_bytes == sizeof(uint16_t)) {
    for_each_word<uint16_t>(piece, slots, offset, visit);
  } else {
    for_each_word<uint8_t>(piece, slots, offset, visit);
  }
}

inline __device__ __noinline__ uint4 gather_odd_unit(const PieceRows& piece,
                                                     const SlotBlocks& slots, uint32_t offset) {
  uint64_t low = 0;
  uint64_t high = 0;
  for_each_widest_word(piece, slots, offset, [&](const auto* address, uint32_t at) {
    const uint64_t bits = uint64_t{*address} << at % 8 * 8;
    low |= at < 8 ? bits : 0;
    high |= at < 8 ? 0 : bits;
  });
  return make_uint4(low, low >> 32, high, high >> 32);
}

inline __device__ __noinline__ void scatter_odd_unit(const PieceRows& piece,
                                                     const SlotBlocks& slots, uint32_t offset,
                                                     uint4 unit) {
  const uint64_t low = uint64_t{unit.y} << 32 | unit.x;
  const uint64_t high = uint64_t{unit.w} << 32 | unit.z;
  for_each_widest_word(piece, slots, offset, [&](auto* address, uint32_t at) {
    *address = (at < 8 ? low : high) >> at % 8 * 8;
  });
}

/// The rows' addresses for a lane's units. Past the end of the piece they repeat its last unit's,
/// so that all four slots are fetched at once, with no branch between them.
struct UnitAddresses {
  __device__ __forceinline__ UnitAddresses(const Block& block, const SlotBlocks& slots) {
    const PieceRows piece = *block.piece;
#pragma unroll
    for (uint32_t step = 0; step < kLaneUnits; ++step) {
      const uint32_t offset = block.offset + unit_index(step) * kUnitBytes;
      exists[step] = offset < piece.bytes;
      at[step] =
          reinterpret_cast<uint4*>(piece.address_of(min(offset, piece.bytes - kUnitBytes), slots));
    }
  }

  uint4* at[kLaneUnits];
  bool exists[kLaneUnits];
};

__device__ __forceinline__ Units gather(const Block& block, const SlotBlocks& slots) {
  Units units = {};
  if (block.piece->word_bytes >= kUnitBytes) {
    const UnitAddresses addresses(block, slots);
#pragma unroll
    for (uint32_t step = 0; step < kLaneUnits; ++step) {
      if (addresses.exists[step]) units.at[step] = __ldcg(addresses.at[step]);
    }
  } else {
#pragma unroll
    for (uint32_t step = 0; step < kLaneUnits; ++step) {
      units.at[step] =
          gather_odd_unit(*block.piece, slots, block.offset + unit_index(step) * kUnitBytes);
    }
  }
  return units;
}

__device__ __forceinline__ void scatter(const Units& units, const Block& block,
                                        const SlotBlocks& slots) {
  if (block.piece->word_bytes >= kUnitBytes) {
    const UnitAddresses addresses(block, slots);
#pragma unroll
    for (uint32_t step = 0; step < kLaneUnits; ++step) {
      if (addresses.exists[step]) __stcg(addresses.at[step], units.at[step]);
    }
  } else {
#pragma unroll
    for (uint32_t step = 0; step < kLaneUnits; ++step) {
      scatter_odd_unit(*block.piece, slots, block.offset + unit_index(step) * kUnitBytes,
                       units.at[step]);
    }
  }
}

__device__ __forceinline__ Units read_raw(const std::byte* record, uint32_t bytes) {
  Units units = {};
#pragma unroll
  for (uint32_t step = 0; step < kLaneUnits; ++step) {
    const uint32_t unit = unit_index(step);
    if (unit * kUnitBytes < bytes) {
      units.at[step] = __ldcg(reinterpret_cast<const uint4*>(record) + unit);
    }
  }
  return units;
}

__device__ __forceinline__ void write_raw(const Units& units, std::byte* record, uint32_t bytes) {
#pragma unroll
  for (uint32_t step = 0; step < kLaneUnits; ++step) {
    const uint32_t unit = unit_index(step);
    if (unit * kUnitBytes < bytes) __stcg(reinterpret_cast<uint4*>(record) + unit, units.at[step]);
  }
}

/// Modulo 2^64, from three parts whose sums each fit the hardware's 32 bits.
__device__ __forceinline__ uint64_t warp_sum(uint64_t value) {
  constexpr uint32_t kPartBits = 24;
  uint64_t sum = 0;
#pragma unroll
  for (uint32_t shift = 0; shift < 64; shift += kPartBits) {
    const uint32_t part = static_cast<uint32_t>(value >> shift) & ((1U << kPartBits) - 1);
    sum += uint64_t{__reduce_add_sync(kAllLanes, part)} << shift;
  }
  return sum;
}

static __device__ const WordKeys kWordKeys = make_word_keys();

__device__ __forceinline__ uint64_t block_sum(const Units& units) {
  uint64_t sum = 0;
#pragma unroll
  for (uint32_t step = 0; step < kLaneUnits; ++step) {
    const uint4 words = units.at[step];
    const uint4 keys = __ldg(reinterpret_cast<const uint4*>(kWordKeys.words) + unit_index(step));
    sum += pair_product(words.x, keys.x, words.y, keys.y);
    sum += pair_product(words.z, keys.z, words.w, keys.w);
  }
  return warp_sum(sum);
}

}  // namespace kvferry::kernels::codec::on_gpu
