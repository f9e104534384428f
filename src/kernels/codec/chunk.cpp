#include "kernels/codec/chunk.h"

#include <stdexcept>

#include "kernels/codec/checksum.h"

namespace kvferry::kernels {

Element element_of(std::string_view dtype) {
  if (dtype == "bfloat16") return Element::kBfloat16;
  if (dtype == "float16") return Element::kFloat16;
  if (dtype.starts_with("float8_e4m3")) return Element::kFloat8E4;
  if (dtype.starts_with("float8_e5m2")) return Element::kFloat8E5;
  return Element::kOpaque;
}

namespace codec {
namespace {

/// Keeps every offset, and the sum of two, within 32 bits.
constexpr int64_t kMaxPlainBytes = int64_t{1} << 30;

uint8_t word_bytes_of(const Plane& plane, int64_t run_stride, int64_t run_bytes) {
  const auto bits = reinterpret_cast<int64_t>(plane.base) | plane.page_stride | plane.token_stride |
                    run_stride | run_bytes | kLineBytes;
  return static_cast<uint8_t>(bits & -bits);
}

}  // namespace

Extent describe(const Chunk& chunk, PieceRows* table) {
  Extent extent;
  for (const ChunkPiece& piece : chunk.pieces) {
    if (piece.heads <= 0 || piece.head_bytes <= 0 || piece.page_size <= 0 || chunk.tokens < 0) {
      throw std::invalid_argument("a chunk's heads, head_bytes and page_size must be positive");
    }
    if (piece.head_bytes > kMaxRowBytes / piece.heads ||
        chunk.tokens > (kMaxPlainBytes - extent.plain_bytes) / (piece.heads * piece.head_bytes)) {
      throw std::invalid_argument("a chunk is past the limit of 1 GiB");
    }
    const Plane& plane = piece.plane;
    const int64_t row_bytes = piece.heads * piece.head_bytes;
    const bool adjacent = piece.heads == 1 || plane.head_stride == piece.head_bytes;
    const int64_t run_bytes = adjacent ? row_bytes : piece.head_bytes;
    const int64_t run_stride = adjacent ? 0 : plane.head_stride;
    const auto bytes = static_cast<uint32_t>(row_bytes * chunk.tokens);
    *table++ = {.base = static_cast<std::byte*>(plane.base),
                .rows = RowOffsets({.page_size = piece.page_size,
                                    .page_stride = plane.page_stride,
                                    .token_stride = plane.token_stride}),
                .run_stride = run_stride,
                .row_bytes = Divisor(row_bytes),
                .run_bytes = Divisor(run_bytes),
                .bytes = bytes,
                .first_block = extent.blocks,
                .plain_offset = extent.plain_bytes,
                .element = piece.element,
                .word_bytes = word_bytes_of(plane, run_stride, run_bytes)};
    extent.blocks += static_cast<uint32_t>(divide_up(bytes, kBlockBytes));
    extent.plain_bytes += padded(bytes);
  }
  return extent;
}

std::optional<Sections> sections_of(const Extent& extent, bool checksum, size_t packed_bytes) {
  const size_t checksum_bytes = checksum ? kChecksumBytes : 0;
  if (packed_bytes < checksum_bytes || packed_bytes - checksum_bytes > extent.plain_bytes) {
    return std::nullopt;
  }
  const auto body_bytes = static_cast<uint32_t>(packed_bytes - checksum_bytes);
  if (body_bytes == extent.plain_bytes) return Sections{false, body_bytes, body_bytes};
  if (body_bytes < extent.directory_bytes()) return std::nullopt;
  const uint32_t records_bytes = body_bytes - extent.directory_bytes();
  if (records_bytes % kUnitBytes != 0) return std::nullopt;
  return Sections{true, records_bytes, body_bytes};
}

uint64_t checksum_seed(const Chunk& chunk) {
  uint64_t seed = chunk.nonce;
  const auto absorb = [&seed](uint32_t high, uint32_t low) {
    seed = mix(seed, uint64_t{high} << 32 | low);
  };
  absorb(chunk.pieces.size(), chunk.tokens);
  for (const ChunkPiece& piece : chunk.pieces) {
    absorb(piece.layer, piece.part);
    absorb(piece.first_head, piece.heads);
    absorb(piece.head_bytes, static_cast<uint32_t>(piece.element));
  }
  // Only where the numbers jump, which is seldom.
  uint32_t next = 0;
  for (uint32_t row = 0, run = 0; row < chunk.tokens; row += run) {
    const auto token = static_cast<uint32_t>(chunk.token_numbers[row]);
    if (token != next) absorb(row, token);
    run = chunk.token_numbers.run_from(row);
    next = token + run;
  }
  return seed;
}

}  // namespace codec
}  // namespace kvferry::kernels
