#pragma once

#include <cstdint>
#include <optional>

#include "kernels/codec/format.h"
#include "kernels/copy/planes.h"

// A chunk as both back ends walk it.

namespace kvferry::kernels::codec {

inline constexpr uint32_t kLineBytes = 64;

/// A piece's rows, seen as one string of bytes.
struct PieceRows {
  std::byte* base;
  RowOffsets rows;
  /// A run is what is contiguous in a row: one head, or all if they are adjacent.
  int64_t run_stride;
  Divisor row_bytes;
  Divisor run_bytes;
  uint32_t bytes;
  uint32_t first_block;
  /// Where the plain form has it.
  uint32_t plain_offset;
  Element element;
  /// The largest power of two, up to a cache line, that divides every run's address and length.
  uint8_t word_bytes;

  KVFERRY_HOST_DEVICE std::byte* address_of(uint32_t offset, const SlotBlocks& slots) const {
    const uint32_t token = offset / row_bytes;
    const uint32_t in_row = offset - token * row_bytes.value();
    const uint32_t run = in_row / run_bytes;
    return base + (rows[slots[token]] + run * run_stride + (in_row - run * run_bytes.value()));
  }
};

/// A block, and the way to the next.
struct Block {
  const PieceRows* piece;
  /// In the piece.
  uint32_t offset;

  KVFERRY_HOST_DEVICE uint32_t bytes() const {
    const uint32_t left = piece->bytes - offset;
    return left < kBlockBytes ? left : kBlockBytes;
  }
  KVFERRY_HOST_DEVICE uint32_t plain_offset() const { return piece->plain_offset + offset; }
  KVFERRY_HOST_DEVICE void advance() {
    offset += kBlockBytes;
    if (offset >= piece->bytes) *this = {piece + 1, 0};
  }
};

/// Fills `table` with an entry for each piece. Throws std::invalid_argument if a piece has no bytes
/// in a row, or the chunk is too large.
Extent describe(const Chunk& chunk, PieceRows* table);

/// What the length of a packed chunk tells.
struct Sections {
  bool has_directory = false;
  uint32_t records_bytes = 0;
  /// Records and directory. The checksum follows.
  uint32_t body_bytes = 0;
};

/// Nothing if no form of the chunk has that length.
std::optional<Sections> sections_of(const Extent& extent, bool checksum, size_t packed_bytes);

}  // namespace kvferry::kernels::codec
