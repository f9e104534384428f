#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <numeric>

#include "kernels/codec/checksum.h"
#include "kernels/codec/host.h"

// A block in plain C++. Its loops have fixed lengths, which lets a compiler vectorise them.

namespace kvferry::kernels::codec {
namespace {

constexpr WordKeys kWordKeys = make_word_keys();
constexpr uint64_t kLowBits = 0x0101010101010101;

/// Bit `i` is the lowest bit of byte `i`.
uint8_t gather_bits(uint64_t bytes) {
  return static_cast<uint8_t>((bytes & kLowBits) * 0x0102040810204080 >> 56);
}

uint64_t spread_bits(uint8_t bits) {
  return (((bits * kLowBits & 0x8040201008040201) + 0x7f * kLowBits) >> 7) & kLowBits;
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

template <Element kElement>
struct PortableBlock {
  static constexpr Coding kCoding = coding_of(kElement);
  static constexpr size_t kElements = kCoding.elements();
  static constexpr auto kEscape = static_cast<uint8_t>(kCoding.escape_code());
  using Keys = std::array<uint8_t, kElements>;
  using Planes = std::array<uint32_t, kCoding.code_bits>;

  /// Finds the top of the window bit by bit.
  static uint8_t choose_base(const Keys& keys) {
    uint32_t top = 0;
    for (uint32_t bit = 128; bit != 0; bit >>= 1) {
      const auto candidate = static_cast<uint8_t>(top + bit);
      uint32_t at_or_above = 0;
      for (size_t first = 0; first < kElements; first += 128) {
        uint8_t some = 0;
        for (size_t i = 0; i < 128; ++i) some += keys[first + i] >= candidate ? 1 : 0;
        at_or_above += some;
      }
      top += at_or_above > kCoding.outliers ? bit : 0;
    }
    return kCoding.base_for(top);
  }

  static uint32_t escapes_in(const Planes& planes) {
    return std::accumulate(planes.begin(), planes.end(), ~0U, std::bit_and{});
  }

  static uint32_t encode(const std::byte* __restrict block, std::byte* __restrict fixed,
                         std::byte* __restrict tail, const UpcomingLines& upcoming) {
    Keys keys;
    for (size_t i = 0; i < kElements; ++i) {
      const std::byte low = block[i * kCoding.element_bytes];
      const std::byte high = block[(i + 1) * kCoding.element_bytes - 1];
      keys[i] = static_cast<uint8_t>(high << 1 | low >> 7);
      if (kCoding.element_bytes == 2) fixed[i] = (high & std::byte{0x80}) | (low & std::byte{0x7f});
    }
    const uint8_t base = choose_base(keys);
    tail[0] = std::byte{base};
    Keys codes;
    for (size_t i = 0; i < kElements; ++i) {
      const auto distance = static_cast<uint8_t>(keys[i] - base);
      codes[i] = distance < kEscape ? distance : kEscape;
    }

    uint32_t escapes = 0;
    for (size_t first = 0; first < kElements; first += kGroupElements) {
      prefetch(upcoming[first * kBlockLines / kElements]);
      Planes planes{};
#pragma GCC unroll 4
      for (size_t i = 0; i < kGroupElements; i += 8) {
        uint64_t eight;
        std::memcpy(&eight, &codes[first + i], sizeof(eight));
#pragma GCC unroll 8
        for (size_t bit = 0; bit < planes.size(); ++bit) {
          planes[bit] |= uint32_t{gather_bits(eight >> bit)} << i;
        }
      }
      std::memcpy(fixed + kCoding.rest_bytes() + first / 8 * planes.size(), &planes,
                  sizeof(planes));
      for (uint32_t left = escapes_in(planes); left != 0; left &= left - 1) {
        tail[++escapes] = std::byte{keys[first + std::countr_zero(left)]};
      }
    }
    return escapes;
  }

  static uint32_t decode(const std::byte* __restrict fixed, const std::byte* __restrict tail,
                         std::byte* __restrict block) {
    const auto base = static_cast<uint8_t>(tail[0]);
    Keys keys;
    uint32_t escapes = 0;
    for (size_t first = 0; first < kElements; first += kGroupElements) {
      Planes planes;
      std::memcpy(&planes, fixed + kCoding.rest_bytes() + first / 8 * planes.size(),
                  sizeof(planes));
#pragma GCC unroll 4
      for (size_t i = 0; i < kGroupElements; i += 8) {
        uint64_t eight = 0;
#pragma GCC unroll 8
        for (size_t bit = 0; bit < planes.size(); ++bit) {
          eight |= spread_bits(static_cast<uint8_t>(planes[bit] >> i)) << bit;
        }
        // Codes have no eighth bit, so nothing carries from byte to byte.
        eight = (eight + (base & 0x7f) * kLowBits) ^ (base & 0x80) * kLowBits;
        std::memcpy(&keys[first + i], &eight, sizeof(eight));
      }
      for (uint32_t left = escapes_in(planes); left != 0; left &= left - 1) {
        keys[first + std::countr_zero(left)] = static_cast<uint8_t>(tail[++escapes]);
      }
    }

    for (size_t i = 0; i < kElements; ++i) {
      const std::byte key{keys[i]};
      if constexpr (kCoding.element_bytes == 2) {
        block[2 * i] = key << 7 | (fixed[i] & std::byte{0x7f});
        block[2 * i + 1] = (fixed[i] & std::byte{0x80}) | key >> 1;
      } else {
        block[i] = key << 7 | key >> 1;
      }
    }
    return escapes;
  }
};

}  // namespace

const BlockCoder& portable_coder() {
  static constexpr BlockCoder kCoder{"portable", sum, encode_with<PortableBlock>,
                                     decode_with<PortableBlock>};
  return kCoder;
}

}  // namespace kvferry::kernels::codec
