#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/block_table.h"
#include "kernels/codec/pack.h"

// Chunks for the tests and the fuzzer, and pools to put them in. Addresses are worked out here, not
// by the code under test.

namespace kvferry::kernels {

using Bytes = std::vector<std::byte>;

/// What both sides know of a chunk, and each piece's rows end to end.
struct Sample {
  int64_t tokens = 0;
  std::vector<ChunkPiece> pieces = {};
  std::vector<Bytes> rows = {};
  std::vector<int32_t> token_numbers = {};
  uint64_t nonce = 0;

  /// Returns the new piece's rows, which are zeros.
  Bytes& add(Element element, int heads, int64_t head_bytes) {
    pieces.push_back({.head_bytes = head_bytes,
                      .heads = heads,
                      .element = element,
                      .layer = static_cast<int32_t>(pieces.size())});
    return rows.emplace_back(tokens * heads * head_bytes);
  }

  int64_t payload_bytes() const {
    int64_t total = 0;
    for (const Bytes& piece : rows) total += std::ssize(piece);
    return total;
  }

  int64_t staged_bytes() const {
    int64_t total = 0;
    for (const Bytes& piece : rows) total += (std::ssize(piece) + 127) / 128 * 128;
    return total;
  }
};

inline bool is_wide(Element element) {
  return element == Element::kBfloat16 || element == Element::kFloat16;
}

inline void fill_with_noise(std::span<std::byte> bytes, std::mt19937_64& random) {
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
    const uint64_t word = random();
    std::memcpy(&bytes[at], &word, std::min(sizeof(word), bytes.size() - at));
  }
}

/// Values on a bell curve, like a cache's, but for a share of arbitrary bit patterns.
inline void fill_like_kv(std::span<std::byte> bytes, Element element, std::mt19937_64& random,
                         double noise_share = 0) {
  fill_with_noise(bytes, random);
  if (element == Element::kOpaque) return;
  const int width = is_wide(element) ? 2 : 1;
  const int exponent_bits = element == Element::kBfloat16   ? 8
                            : element == Element::kFloat8E4 ? 4
                                                            : 5;
  const int mantissa_bits = 8 * width - 1 - exponent_bits;
  const int rebias = (127 - ((1 << (exponent_bits - 1)) - 1)) << mantissa_bits;
  for (size_t at = 0; at + width <= bytes.size(); at += width) {
    const uint64_t draw = random();
    if (static_cast<double>(draw >> 48) < noise_share * 65536) continue;
    const int sum = static_cast<int16_t>(draw) + static_cast<int16_t>(draw >> 16) +
                    static_cast<int16_t>(draw >> 32);
    const float value = static_cast<float>(std::abs(sum)) / 32768;
    int32_t bits = 0;
    std::memcpy(&bits, &value, sizeof(bits));
    bits = std::max((bits >> (23 - mantissa_bits)) - rebias, 0) | (sum < 0) << (8 * width - 1);
    std::memcpy(&bytes[at], &bits, width);
  }
}

/// One side's pages for a sample, as an image: every piece has a layout of its own, drawn at
/// random, the slots are shuffled, and all that is not a row is noise.
class Pages {
 public:
  Pages(const Sample& sample, std::mt19937_64& random) : sample_(&sample), pieces_(sample.pieces) {
    const int32_t block_tokens = std::array{1, 1, 3, 16}[random() % 4];
    std::vector<int32_t> blocks(sample.tokens / block_tokens + 5);
    std::iota(blocks.begin(), blocks.end(), 0);
    if (random() % 8 != 0) std::shuffle(blocks.begin(), blocks.end(), random);
    for (size_t place = random() % block_tokens; std::ssize(slots_) < sample.tokens; ++place) {
      slots_.push_back(blocks[place / block_tokens] * block_tokens +
                       static_cast<int32_t>(place % block_tokens));
    }
    const int64_t slots = std::ssize(blocks) * block_tokens;

    int64_t size = 256;
    for (ChunkPiece& piece : pieces_) {
      constexpr int64_t kPageSizes[] = {1, 3, 16};
      constexpr int64_t kGaps[] = {0, 0, 0, 0, 16, 16, 4, 2, 1};
      const int64_t gap = kGaps[random() % std::size(kGaps)];
      piece.page_size = kPageSizes[random() % std::size(kPageSizes)];
      Plane& plane = piece.plane;
      if (random() % 2 == 0) {
        plane.token_stride = piece.head_bytes;
        plane.head_stride = piece.page_size * piece.head_bytes + gap;
        plane.page_stride = piece.heads * plane.head_stride;
      } else {
        // Some heads of a wider row.
        plane.head_stride = piece.head_bytes;
        plane.token_stride = (piece.heads + static_cast<int>(random() % 2)) * piece.head_bytes;
        plane.page_stride = piece.page_size * plane.token_stride + gap;
      }
      starts_.push_back(size + (random() % 2 == 0 ? gap : 0));
      size += (slots / piece.page_size + 1) * plane.page_stride / 64 * 64 + 128;
    }
    image_.resize(size);
    fill_with_noise(image_, random);
  }

  const Bytes& image() const { return image_; }

  /// `image` with the sample's rows in their places.
  Bytes with_rows(Bytes image) const {
    for (size_t p = 0; p < pieces_.size(); ++p) {
      const ChunkPiece& piece = pieces_[p];
      const std::byte* from = sample_->rows[p].data();
      for (const int32_t slot : slots_) {
        const int64_t row = starts_[p] + slot / piece.page_size * piece.plane.page_stride +
                            slot % piece.page_size * piece.plane.token_stride;
        for (int head = 0; head < piece.heads; ++head, from += piece.head_bytes) {
          std::memcpy(&image[row + head * piece.plane.head_stride], from, piece.head_bytes);
        }
      }
    }
    return image;
  }

  /// The chunk in a copy of the image at `memory`. It lasts until the next call.
  Chunk chunk_at(std::byte* memory) {
    for (size_t p = 0; p < pieces_.size(); ++p) pieces_[p].plane.base = memory + starts_[p];
    const bool in_order =
        std::ranges::is_sorted(slots_) && !slots_.empty() && slots_.back() + 1 == sample_->tokens;
    slot_table_ = in_order ? BlockTable() : BlockTable(slots_);
    number_table_ = BlockTable(sample_->token_numbers);
    return {.pieces = pieces_,
            .tokens = sample_->tokens,
            .slots = slot_table_.view(),
            .token_numbers = number_table_.view(),
            .nonce = sample_->nonce};
  }

 private:
  const Sample* sample_;
  std::vector<ChunkPiece> pieces_;
  std::vector<int64_t> starts_;
  std::vector<int32_t> slots_;
  BlockTable slot_table_;
  BlockTable number_table_;
  Bytes image_;
};

}  // namespace kvferry::kernels
