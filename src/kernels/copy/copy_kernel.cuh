#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/copy/planes.h"
#include "kernels/index/routes.h"
#include "kernels/launch.cuh"

// The copy on the GPU. Every contiguous piece of a row is cut into segments of a cache line, and a
// warp takes a tile of 32 segments, so that it has the same work whatever the width of a row. First
// each lane finds the addresses of one segment; then the lanes move the segments together.

namespace kvferry::kernels::cuda {

inline constexpr uint32_t kWarpSize = 32;
inline constexpr uint32_t kAllLanes = 0xffffffff;
inline constexpr int kMaxBlockThreads = 1024;
inline constexpr uint32_t kSegmentBytes = 128;
inline constexpr uint32_t kTileSegments = kWarpSize;

/// One side of a TiledBatch.
struct TiledPlanes {
  uint64_t origin;
  int64_t layer_stride;
  const uint64_t* table;
  RowOffsets rows;
  int64_t piece_stride;
  /// Where its list starts in Launch::addresses, or -1.
  int32_t first_address;
};

struct TiledBatch {
  TiledPlanes source;
  TiledPlanes destination;
  Divisor tiles_per_layer;
  Divisor segments_per_row;
  Divisor segments_per_piece;
  uint32_t piece_bytes;
  uint32_t first_tile;
  uint32_t end_tile;
};

/// A kernel's whole input. It travels as the launch's parameter, so a graph keeps its own copy.
template <class RouteSource, int kBatches, int kAddresses>
struct Launch {
  static constexpr int kMaxBatches = kBatches;
  static constexpr int kMaxAddresses = kAddresses;

  RouteSource routes;
  uint32_t* out_of_range;
  uint32_t tokens;
  uint32_t tiles;
  TiledBatch batches[kBatches];
  uint64_t addresses[kAddresses];

  __device__ uint64_t start_of(const TiledPlanes& planes, uint32_t layer) const {
    uint64_t start = planes.origin + layer * planes.layer_stride;
    if (planes.table != nullptr) start += planes.table[layer];
    if (planes.first_address >= 0) start += addresses[planes.first_address + layer];
    return start;
  }
};

/// It has no bytes if its token does not move.
struct Segment {
  uint64_t source = 0;
  uint64_t destination = 0;
  uint32_t bytes = 0;
};

template <class Launch>
__device__ __forceinline__ Segment find_segment(const Launch& launch, const TiledBatch& batch,
                                                uint32_t tile, uint32_t lane) {
  const uint32_t layer = tile / batch.tiles_per_layer;
  const uint32_t in_layer = tile % batch.tiles_per_layer * kTileSegments + lane;
  const uint32_t token = in_layer / batch.segments_per_row;
  if (token >= launch.tokens) return {};

  const uint32_t in_row = in_layer % batch.segments_per_row;
  const uint32_t piece = in_row / batch.segments_per_piece;
  const uint32_t column = in_row % batch.segments_per_piece * kSegmentBytes;
  const uint64_t source =
      launch.start_of(batch.source, layer) + piece * batch.source.piece_stride + column;
  const uint64_t destination =
      launch.start_of(batch.destination, layer) + piece * batch.destination.piece_stride + column;
  if constexpr (std::is_same_v<decltype(launch.routes), PageTableRoutes>) {
    // The destination is three dependent loads away. The source is the token's own row.
    asm volatile("prefetch.global.L2 [%0];" ::"l"(source + batch.source.rows[token]));
  }

  const Route route = launch.routes(static_cast<int32_t>(token));
  if (!route.moves()) {
    if (route.out_of_range()) *launch.out_of_range = 1;
    return {};
  }
  return {source + batch.source.rows[route.source],
          destination + batch.destination.rows[route.destination],
          min(batch.piece_bytes - column, kSegmentBytes)};
}

template <class Word>
__device__ __forceinline__ Word load(uint64_t address) {
  return __ldcg(reinterpret_cast<const Word*>(address));
}

template <class Word>
__device__ __forceinline__ void store(uint64_t address, Word word) {
  __stcg(reinterpret_cast<Word*>(address), word);
}

/// The usual tile, whose segments are all whole and aligned to 16 bytes. Every load is under way
/// before the first store.
__device__ __forceinline__ void move_whole_segments(const Segment& own, uint32_t lane) {
  constexpr uint32_t kLanesPerSegment = kSegmentBytes / sizeof(uint4);
  constexpr uint32_t kSegmentsPerStep = kWarpSize / kLanesPerSegment;
  constexpr uint32_t kSteps = kTileSegments / kSegmentsPerStep;
  const uint32_t first = lane / kLanesPerSegment;
  const uint32_t column = lane % kLanesPerSegment * sizeof(uint4);

  uint4 words[kSteps];
#pragma unroll
  for (uint32_t step = 0; step < kSteps; ++step) {
    const int owner = static_cast<int>(first + step * kSegmentsPerStep);
    words[step] = load<uint4>(__shfl_sync(kAllLanes, own.source, owner) + column);
  }
#pragma unroll
  for (uint32_t step = 0; step < kSteps; ++step) {
    const int owner = static_cast<int>(first + step * kSegmentsPerStep);
    store(__shfl_sync(kAllLanes, own.destination, owner) + column, words[step]);
  }
}

/// Any tile whose addresses and lengths are multiples of `Word`. Each segment has the room of the
/// longest, rounded up to a power of two, so that narrow rows keep the lanes busy too.
template <class Word>
__device__ __forceinline__ void move_segments(const Segment& own, uint32_t longest, uint32_t lane) {
  constexpr uint32_t kSteps = 4;
  constexpr uint32_t kStepBytes = kWarpSize * sizeof(Word);
  const int room_bits = 32 - __clz(static_cast<int>(longest - 1));
  const uint32_t column_mask = (1U << room_bits) - 1;
  const uint32_t end = kTileSegments << room_bits;

#pragma unroll 1
  for (uint32_t start = 0; start < end; start += kSteps * kStepBytes) {
    Word words[kSteps] = {};
    bool wanted[kSteps] = {};
#pragma unroll
    for (uint32_t step = 0; step < kSteps; ++step) {
      const uint32_t at = start + step * kStepBytes + lane * sizeof(Word);
      const int owner = static_cast<int>(at >> room_bits);
      const uint64_t source = __shfl_sync(kAllLanes, own.source, owner);
      wanted[step] = (at & column_mask) < __shfl_sync(kAllLanes, own.bytes, owner) && at < end;
      if (wanted[step]) words[step] = load<Word>(source + (at & column_mask));
    }
#pragma unroll
    for (uint32_t step = 0; step < kSteps; ++step) {
      const uint32_t at = start + step * kStepBytes + lane * sizeof(Word);
      const int owner = static_cast<int>(at >> room_bits);
      const uint64_t destination = __shfl_sync(kAllLanes, own.destination, owner);
      if (wanted[step]) store(destination + (at & column_mask), words[step]);
    }
  }
}

/// Picks the widest word here, because the host cannot see the addresses in a table.
__device__ __forceinline__ void move_tile(const Segment& own, uint32_t lane) {
  const auto address_bits = static_cast<uint32_t>(own.source | own.destination);
  if (__all_sync(kAllLanes, own.bytes == kSegmentBytes && address_bits % sizeof(uint4) == 0)) {
    move_whole_segments(own, lane);
    return;
  }
  const uint32_t longest = __reduce_max_sync(kAllLanes, own.bytes);
  const uint32_t bits = __reduce_or_sync(kAllLanes, address_bits | own.bytes);
  if (longest == 0) return;
  if (bits % 16 == 0) {
    move_segments<uint4>(own, longest, lane);
  } else if (bits % 8 == 0) {
    move_segments<uint2>(own, longest, lane);
  } else if (bits % 4 == 0) {
    move_segments<uint32_t>(own, longest, lane);
  } else if (bits % 2 == 0) {
    move_segments<uint16_t>(own, longest, lane);
  } else {
    move_segments<uint8_t>(own, longest, lane);
  }
}

template <class Launch>
__global__ void __launch_bounds__(kMaxBlockThreads)
    copy_tiles(const __grid_constant__ Launch launch) {
  const uint32_t lane = threadIdx.x % kWarpSize;
  const uint32_t block_warps = blockDim.x / kWarpSize;
  // Through a shuffle, the compiler knows that the whole warp agrees on it.
  const uint32_t warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);

  await_earlier_kernels();
  int current = 0;
  for (uint32_t tile = blockIdx.x * block_warps + warp; tile < launch.tiles;
       tile += gridDim.x * block_warps) {
    while (tile >= launch.batches[current].end_tile) ++current;
    const TiledBatch& batch = launch.batches[current];
    move_tile(find_segment(launch, batch, tile - batch.first_tile, lane), lane);
  }
}

}  // namespace kvferry::kernels::cuda
