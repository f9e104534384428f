#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "kernels/codec/checksum.h"
#include "kernels/codec/host.h"

// A block in plain C++, eight keys to a 64-bit word.

namespace kvferry::kernels::codec {
namespace {

constexpr WordKeys kWordKeys = make_word_keys();
constexpr uint64_t kLowBits = 0x0101010101010101;
constexpr uint32_t kGroupPlaneBytes = kGroupElements / 8;

using Keys = std::array<uint8_t, kBlockBytes>;

/// Bit `i` is the lowest bit of byte `i`.
uint8_t gather_bits(uint64_t bytes) {
  return static_cast<uint8_t>((bytes & kLowBits) * 0x0102040810204080 >> 56);
}

uint64_t spread_bits(uint8_t bits) {
  return (((bits * kLowBits & 0x8040201008040201) + 0x7f * kLowBits) >> 7) & kLowBits;
}

/// Where the fixed part has the lowest bits of the eight codes from `first`.
uint32_t code_offset(const Coding& coding, uint32_t first) {
  return coding.rest_bytes() + first / kGroupElements * kGroupPlaneBytes * coding.code_bits +
         first % kGroupElements / 8;
}

uint32_t choose_base(const Coding& coding, const Keys& keys) {
  std::array<uint16_t, 256> counts{};
  for (uint32_t i = 0; i < coding.elements(); ++i) ++counts[keys[i]];
  uint32_t top = 255;
  for (uint32_t at_or_above = counts[top]; at_or_above <= coding.outliers;) {
    at_or_above += counts[--top];
  }
  return coding.base_for(top);
}

uint64_t sum(const std::byte* block) {
  uint64_t total = 0;
  for (size_t i = 0; i < WordKeys::kCount; i += 2) {
    uint32_t pair[2];
    std::memcpy(pair, block + i * sizeof(uint32_t), sizeof(pair));
    total += pair_product(pair[0], kWordKeys.words[i], pair[1], kWordKeys.words[i + 1]);
  }
  return total;
}

uint32_t encode(Element element, const std::byte* __restrict block, std::byte* __restrict fixed,
                std::byte* __restrict tail) {
  const Coding coding = coding_of(element);
  Keys keys;
  if (coding.element_bytes == 2) {
    for (size_t i = 0; i < kBlockBytes / 2; ++i) {
      const std::byte low = block[2 * i];
      const std::byte high = block[2 * i + 1];
      keys[i] = static_cast<uint8_t>(high << 1 | low >> 7);
      fixed[i] = (high & std::byte{0x80}) | (low & std::byte{0x7f});
    }
  } else {
    for (size_t i = 0; i < kBlockBytes; ++i) keys[i] = std::rotl(static_cast<uint8_t>(block[i]), 1);
  }

  const uint32_t base = choose_base(coding, keys);
  tail[0] = static_cast<std::byte>(base);
  Keys codes;
  uint32_t escapes = 0;
  for (uint32_t i = 0; i < coding.elements(); ++i) {
    codes[i] = std::min<uint8_t>(keys[i] - base, coding.escape_code());
    tail[1 + escapes] = static_cast<std::byte>(keys[i]);
    escapes += codes[i] == coding.escape_code() ? 1 : 0;
  }

  for (uint32_t first = 0; first < coding.elements(); first += 8) {
    uint64_t eight;
    std::memcpy(&eight, &codes[first], sizeof(eight));
    std::byte* const bits = fixed + code_offset(coding, first);
    for (size_t bit = 0; bit < coding.code_bits; ++bit) {
      bits[bit * kGroupPlaneBytes] = static_cast<std::byte>(gather_bits(eight >> bit));
    }
  }
  return escapes;
}

uint32_t decode(Element element, const std::byte* __restrict fixed,
                const std::byte* __restrict tail, std::byte* __restrict block) {
  const Coding coding = coding_of(element);
  Keys keys;
  uint32_t escapes = 0;
  for (uint32_t first = 0; first < coding.elements(); first += 8) {
    const std::byte* const bits = fixed + code_offset(coding, first);
    uint64_t eight = 0;
    for (size_t bit = 0; bit < coding.code_bits; ++bit) {
      eight |= spread_bits(static_cast<uint8_t>(bits[bit * kGroupPlaneBytes])) << bit;
    }
    for (uint32_t i = first; i < first + 8; ++i, eight >>= 8) {
      const auto code = static_cast<uint8_t>(eight);
      keys[i] = code == coding.escape_code() ? static_cast<uint8_t>(tail[++escapes])
                                             : static_cast<uint8_t>(tail[0]) + code;
    }
  }

  if (coding.element_bytes == 2) {
    for (size_t i = 0; i < kBlockBytes / 2; ++i) {
      const std::byte key{keys[i]};
      block[2 * i] = key << 7 | (fixed[i] & std::byte{0x7f});
      block[2 * i + 1] = (fixed[i] & std::byte{0x80}) | key >> 1;
    }
  } else {
    for (size_t i = 0; i < kBlockBytes; ++i) block[i] = std::byte{std::rotr(keys[i], 1)};
  }
  return escapes;
}

}  // namespace

const BlockCoder& portable_coder() {
  static constexpr BlockCoder kCoder{"portable", sum, encode, decode};
  return kCoder;
}

}  // namespace kvferry::kernels::codec
