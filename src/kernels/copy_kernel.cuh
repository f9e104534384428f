#pragma once

#include <cstdint>

#include "kernels/routes.h"
#include "kernels/stack.h"

// The copy on the GPU. The rows of a plane, laid end to end in token order, are cut into tiles of
// equal size, so that a warp has the same work whatever the width of a row. A warp copies a tile in
// two steps: each lane finds the addresses of one of its rows, then all lanes move its bytes.

namespace kvferry::kernels::cuda {

inline constexpr uint32_t kWarpSize = 32;
inline constexpr uint32_t kAllLanes = 0xffffffff;
inline constexpr int kMaxBlockThreads = 1024;
/// Loads that a lane has under way before its first store.
inline constexpr uint32_t kWordsInFlight = 8;
inline constexpr uint32_t kMaxTileBytes = kWarpSize * kWordsInFlight * sizeof(uint4);

/// One side of a TiledStack.
struct TiledPlanes {
  uint64_t origin;
  int64_t layer_stride;
  const uint64_t* table;
  RowOffsets rows;
  int64_t piece_gap;
  /// Where its list starts in Launch::addresses, or -1.
  int32_t first_address;
};

struct TiledStack {
  TiledPlanes source;
  TiledPlanes destination;
  /// (2^64 - 1) / row_bytes.
  uint64_t row_reciprocal;
  Divisor row_bytes;
  Divisor piece_bytes;
  Divisor tiles_per_layer;
  /// Whole rows or a multiple of 16 bytes, and so few that a tile touches at most a row per lane.
  uint32_t tile_bytes;
  uint32_t first_tile;
  uint32_t end_tile;
};

/// A kernel's whole input. It travels as the launch's parameter, so a graph keeps its own copy.
template <class RouteSource, int kStacks, int kAddresses>
struct Launch {
  static constexpr int kMaxStacks = kStacks;
  static constexpr int kMaxAddresses = kAddresses;

  RouteSource routes;
  uint32_t* out_of_range;
  uint32_t tokens;
  uint32_t tiles;
  TiledStack stacks[kStacks];
  uint64_t addresses[kAddresses];

  __device__ uint64_t start_of(const TiledPlanes& planes, uint32_t layer) const {
    uint64_t start = planes.origin + layer * planes.layer_stride;
    if (planes.table != nullptr) start += planes.table[layer];
    if (planes.first_address >= 0) start += addresses[planes.first_address + layer];
    return start;
  }
};

/// A warp's work: `bytes` bytes, from byte `first_column` of the row of lane 0 on.
struct Tile {
  uint32_t first_column;
  uint32_t bytes;
  /// The row of this lane. Both are 0 if it does not move.
  uint64_t source_row;
  uint64_t destination_row;
};

template <class Launch>
__device__ __forceinline__ Tile find_tile(const Launch& launch, const TiledStack& stack,
                                          uint32_t number, uint32_t lane) {
  const uint32_t layer = number / stack.tiles_per_layer;
  const uint64_t first_byte = uint64_t{number % stack.tiles_per_layer} * stack.tile_bytes;
  const uint32_t row_bytes = stack.row_bytes.value();

  // The estimate is at most one short.
  auto first_token = static_cast<uint32_t>(__umul64hi(first_byte, stack.row_reciprocal));
  uint32_t first_column = static_cast<uint32_t>(first_byte) - first_token * row_bytes;
  if (first_column >= row_bytes) {
    ++first_token;
    first_column -= row_bytes;
  }

  const uint64_t bytes_left = uint64_t{launch.tokens} * row_bytes - first_byte;
  Tile tile{first_column, static_cast<uint32_t>(min(bytes_left, uint64_t{stack.tile_bytes})), 0, 0};
  if (uint64_t{lane} * row_bytes < first_column + tile.bytes) {
    const uint64_t source = launch.start_of(stack.source, layer);
    const uint64_t destination = launch.start_of(stack.destination, layer);
    const Route route = launch.routes(static_cast<int32_t>(first_token + lane));
    if (route.moves()) {
      tile.source_row = source + stack.source.rows[route.source];
      tile.destination_row = destination + stack.destination.rows[route.destination];
    } else if (route.out_of_range()) {
      *launch.out_of_range = 1;
    }
  }
  return tile;
}

/// The address of the tile's byte `position` on one side, or null. The whole warp calls it.
template <class Word, bool kPieces>
__device__ __forceinline__ Word* locate(const TiledStack& stack, const Tile& tile, uint64_t own_row,
                                        int64_t piece_gap, uint32_t position) {
  const uint32_t byte = tile.first_column + position;
  const uint32_t lane = byte / stack.row_bytes;
  const uint32_t column = byte - lane * stack.row_bytes.value();
  const uint64_t row = __shfl_sync(kAllLanes, own_row, static_cast<int>(lane));
  uint64_t address = row + column;
  if constexpr (kPieces) address += column / stack.piece_bytes * piece_gap;
  return row != 0 && position < tile.bytes ? reinterpret_cast<Word*>(address) : nullptr;
}

template <class Word, bool kPieces, uint32_t kWords>
__device__ __forceinline__ void move_tile(const TiledStack& stack, const Tile& tile,
                                          uint32_t lane) {
  constexpr uint32_t kStep = kWarpSize * sizeof(Word);
#pragma unroll 1
  for (uint32_t done = 0; done < tile.bytes; done += kWords * kStep) {
    const uint32_t first = done + lane * sizeof(Word);
    Word words[kWords];
#pragma unroll
    for (uint32_t i = 0; i < kWords; ++i) {
      const Word* from = locate<const Word, kPieces>(stack, tile, tile.source_row,
                                                     stack.source.piece_gap, first + i * kStep);
      if (from != nullptr) words[i] = __ldcg(from);
    }
#pragma unroll
    for (uint32_t i = 0; i < kWords; ++i) {
      Word* to = locate<Word, kPieces>(stack, tile, tile.destination_row,
                                       stack.destination.piece_gap, first + i * kStep);
      if (to != nullptr) __stcg(to, words[i]);
    }
  }
}

template <class Launch>
__global__ void __launch_bounds__(kMaxBlockThreads)
    copy_tiles(const __grid_constant__ Launch launch) {
  const uint32_t lane = threadIdx.x % kWarpSize;
  const uint32_t block_warps = blockDim.x / kWarpSize;
  // Through a shuffle, the compiler knows that the whole warp agrees on it.
  const uint32_t warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);

  int current = 0;
  for (uint32_t number = blockIdx.x * block_warps + warp; number < launch.tiles;
       number += gridDim.x * block_warps) {
    while (number >= launch.stacks[current].end_tile) ++current;
    const TiledStack& stack = launch.stacks[current];
    const Tile tile = find_tile(launch, stack, number - stack.first_tile, lane);

    const uint64_t gaps = stack.source.piece_gap | stack.destination.piece_gap;
    const uint32_t low_bits = __reduce_or_sync(
        kAllLanes, static_cast<uint32_t>(tile.source_row | tile.destination_row | gaps) |
                       stack.piece_bytes.value());
    if (low_bits % 16 == 0 && gaps == 0) {
      move_tile<uint4, false, kWordsInFlight>(stack, tile, lane);
    } else if (low_bits % 16 == 0) {
      move_tile<uint4, true, kWordsInFlight>(stack, tile, lane);
    } else if (low_bits % 8 == 0) {
      move_tile<uint2, true, 4>(stack, tile, lane);
    } else if (low_bits % 4 == 0) {
      move_tile<uint32_t, true, 4>(stack, tile, lane);
    } else if (low_bits % 2 == 0) {
      move_tile<uint16_t, true, 4>(stack, tile, lane);
    } else {
      move_tile<uint8_t, true, 4>(stack, tile, lane);
    }
  }
}

}  // namespace kvferry::kernels::cuda
