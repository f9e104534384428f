#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <array>
#include <cstring>

#include "kernels/codec/checksum.h"
#include "kernels/codec/host.h"

// A block with AVX2: one vector holds the keys of a group, and no branch depends on one key.

namespace kvferry::kernels::codec {

#if defined(__x86_64__)
namespace {

#define KVFERRY_AVX2 [[gnu::target("avx2,popcnt")]]

constexpr WordKeys kWordKeys = make_word_keys();
constexpr size_t kVectorBytes = sizeof(__m256i);

/// Shuffles of eight bytes, by a mask of those that escape.
struct Shuffles {
  /// Moves the escaped keys to the front.
  std::array<uint64_t, 256> compact;
  /// Moves them back.
  std::array<uint64_t, 256> expand;
};

constexpr Shuffles kShuffles = [] {
  Shuffles shuffles{};
  for (uint32_t mask = 0; mask < 256; ++mask) {
    for (uint64_t place = 0, rank = 0; place < 8; ++place) {
      if ((mask >> place & 1) == 0) continue;
      shuffles.compact[mask] |= place << 8 * rank;
      shuffles.expand[mask] |= rank++ << 8 * place;
    }
  }
  return shuffles;
}();

KVFERRY_AVX2 __m256i load(const void* vectors, size_t index) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(vectors) + index);
}

KVFERRY_AVX2 void store(void* vectors, size_t index, __m256i value) {
  _mm256_storeu_si256(static_cast<__m256i*>(vectors) + index, value);
}

KVFERRY_AVX2 __m128i load_eight(const void* bytes) {
  return _mm_loadl_epi64(static_cast<const __m128i*>(bytes));
}

KVFERRY_AVX2 __m256i splat(uint32_t byte) { return _mm256_set1_epi8(static_cast<char>(byte)); }

/// In each byte, the bits of `mask` from `set` and the others from `clear`.
KVFERRY_AVX2 __m256i merge(uint32_t mask, __m256i set, __m256i clear) {
  return (set & splat(mask)) | (clear & ~splat(mask));
}

KVFERRY_AVX2 uint64_t add_lanes(__m256i lanes) {
  const __m128i half =
      _mm_add_epi64(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
  return _mm_cvtsi128_si64(_mm_add_epi64(half, _mm_unpackhi_epi64(half, half)));
}

KVFERRY_AVX2 uint32_t least_byte(__m256i bytes) {
  const __m128i half =
      _mm_min_epu8(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1));
  return _mm_cvtsi128_si32(_mm_minpos_epu16(_mm_min_epu8(half, _mm_srli_epi16(half, 8)))) & 0xff;
}

KVFERRY_AVX2 uint64_t sum(const std::byte* block) {
  __m256i total = _mm256_setzero_si256();
#pragma GCC unroll 4
  for (size_t i = 0; i < kBlockBytes / kVectorBytes; ++i) {
    const __m256i pairs = _mm256_add_epi32(load(block, i), load(kWordKeys.words, i));
    total = _mm256_add_epi64(total, _mm256_mul_epu32(pairs, _mm256_srli_epi64(pairs, 32)));
  }
  return add_lanes(total);
}

KVFERRY_AVX2 void stream(std::byte* to, const std::byte* from, uint32_t bytes) {
#pragma GCC unroll 2
  for (size_t i = 0; i < bytes / kVectorBytes; ++i) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + i, load(from, i));
  }
}

void fence() { _mm_sfence(); }

template <Element kElement>
struct Avx2Block {
  static constexpr Coding kCoding = coding_of(kElement);
  static constexpr size_t kGroups = kCoding.elements() / kGroupElements;

  /// Returns a group's keys, and stores its other bytes.
  KVFERRY_AVX2 static __m256i split(const std::byte* block, size_t group, std::byte* rest) {
    __m256i low;
    __m256i high;
    if constexpr (kCoding.element_bytes == 2) {
      const __m256i apart = _mm256_broadcastsi128_si256(
          _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
      const __m256i first = _mm256_shuffle_epi8(load(block, 2 * group), apart);
      const __m256i second = _mm256_shuffle_epi8(load(block, 2 * group + 1), apart);
      low = _mm256_permute4x64_epi64(_mm256_unpacklo_epi64(first, second), 0xd8);
      high = _mm256_permute4x64_epi64(_mm256_unpackhi_epi64(first, second), 0xd8);
      store(rest, group, merge(0x80, high, low));
    } else {
      low = high = load(block, group);
    }
    const __m256i carry = _mm256_cmpgt_epi8(_mm256_setzero_si256(), low);
    return _mm256_sub_epi8(_mm256_add_epi8(high, high), carry);
  }

  KVFERRY_AVX2 static void join(__m256i keys, const std::byte* rest, size_t group,
                                std::byte* block) {
    const __m256i last_bit = _mm256_slli_epi16(keys, 7);
    const __m256i first_bits = _mm256_srli_epi16(keys, 1);
    if constexpr (kCoding.element_bytes == 2) {
      const __m256i others = load(rest, group);
      const __m256i low = _mm256_permute4x64_epi64(merge(0x80, last_bit, others), 0xd8);
      const __m256i high = _mm256_permute4x64_epi64(merge(0x80, others, first_bits), 0xd8);
      store(block, 2 * group, _mm256_unpacklo_epi8(low, high));
      store(block, 2 * group + 1, _mm256_unpackhi_epi8(low, high));
    } else {
      store(block, group, merge(0x80, last_bit, first_bits));
    }
  }

  /// Finds the top of the window by bisection. `highest` has the highest key at each place of a
  /// group. Those are more keys than may be outliers, so the top lies among them. `biased` has the
  /// keys less 128, as AVX2 compares only signed bytes.
  KVFERRY_AVX2 static uint32_t choose_base(const __m256i* biased, __m256i highest) {
    static_assert(kCoding.outliers < kGroupElements);
    uint32_t top = least_byte(highest);
    for (uint32_t choices = 256 - least_byte(~highest) - top; choices > 1;) {
      const uint32_t half = choices / 2;
      const __m256i below = splat((top + half - 1) ^ 0x80);
      __m256i counts = _mm256_setzero_si256();
#pragma GCC unroll 64
      for (size_t group = 0; group < kGroups; ++group) {
        counts = _mm256_sub_epi8(counts, _mm256_cmpgt_epi8(biased[group], below));
      }
      const uint64_t at_or_above = add_lanes(_mm256_sad_epu8(counts, _mm256_setzero_si256()));
      top += at_or_above > kCoding.outliers ? half : 0;
      choices -= half;
    }
    return kCoding.base_for(top);
  }

  KVFERRY_AVX2 static uint32_t encode(const std::byte* block, std::byte* fixed, std::byte* tail,
                                      const UpcomingLines& upcoming) {
    __m256i keys[kGroups];
    __m256i biased[kGroups];
    __m256i highest = _mm256_setzero_si256();
    for (size_t group = 0; group < kGroups; ++group) {
      prefetch_packed(fixed, group * kBlockLines / kGroups);
      keys[group] = split(block, group, fixed);
      biased[group] = keys[group] ^ splat(0x80);
      highest = _mm256_max_epu8(highest, keys[group]);
    }
    const uint32_t base = choose_base(biased, highest);
    tail[0] = static_cast<std::byte>(base);

    const __m256i escape = splat(kCoding.escape_code());
    std::byte* planes = fixed + kCoding.rest_bytes();
    std::byte* escaped = tail + 1;
    for (size_t group = 0; group < kGroups; ++group) {
      prefetch(upcoming[group * kBlockLines / kGroups]);
      const __m256i codes = _mm256_min_epu8(_mm256_sub_epi8(keys[group], splat(base)), escape);
#pragma GCC unroll 8
      for (int bit = 0; bit < int{kCoding.code_bits}; ++bit, planes += sizeof(uint32_t)) {
        const int plane = _mm256_movemask_epi8(_mm256_slli_epi16(codes, 7 - bit));
        std::memcpy(planes, &plane, sizeof(plane));
      }
      const uint32_t escapes = _mm256_movemask_epi8(_mm256_cmpeq_epi8(codes, escape));
#pragma GCC unroll 4
      for (uint32_t first = 0; first < kGroupElements; first += 8) {
        const uint32_t mask = escapes >> first & 0xff;
        const __m128i eight = load_eight(reinterpret_cast<const std::byte*>(&keys[group]) + first);
        _mm_storel_epi64(reinterpret_cast<__m128i*>(escaped),
                         _mm_shuffle_epi8(eight, load_eight(&kShuffles.compact[mask])));
        escaped += _mm_popcnt_u32(mask);
      }
    }
    return escaped - (tail + 1);
  }

  /// Puts the next escaped keys in the places that `escapes` marks among sixteen.
  KVFERRY_AVX2 static __m128i expand(uint32_t escapes, const std::byte*& escaped) {
    __m128i halves[2];
#pragma GCC unroll 2
    for (__m128i& half : halves) {
      const uint32_t mask = escapes & 0xff;
      half = _mm_shuffle_epi8(load_eight(escaped), load_eight(&kShuffles.expand[mask]));
      escaped += _mm_popcnt_u32(mask);
      escapes >>= 8;
    }
    return _mm_unpacklo_epi64(halves[0], halves[1]);
  }

  KVFERRY_AVX2 static uint32_t decode(const std::byte* fixed, const std::byte* tail,
                                      std::byte* block) {
    constexpr int64_t kEachByte = 0x0101010101010101;
    const __m256i own_byte = _mm256_setr_epi64x(0, kEachByte, 2 * kEachByte, 3 * kEachByte);
    const __m256i own_bit = _mm256_set1_epi64x(static_cast<int64_t>(0x8040201008040201));
    const __m256i base = splat(static_cast<uint32_t>(tail[0]));
    const std::byte* planes = fixed + kCoding.rest_bytes();
    const std::byte* escaped = tail + 1;

    for (size_t group = 0; group < kGroups; ++group) {
      prefetch_packed(fixed, group * kBlockLines / kGroups);
      __m256i codes = _mm256_setzero_si256();
#pragma GCC unroll 8
      for (size_t bit = kCoding.code_bits; bit > 0; --bit) {
        int plane = 0;
        std::memcpy(&plane, planes + (bit - 1) * sizeof(plane), sizeof(plane));
        const __m256i bits = _mm256_shuffle_epi8(_mm256_set1_epi32(plane), own_byte) & own_bit;
        codes = _mm256_sub_epi8(_mm256_add_epi8(codes, codes), _mm256_cmpeq_epi8(bits, own_bit));
      }
      planes += kCoding.code_bits * sizeof(uint32_t);

      const __m256i is_escape = _mm256_cmpeq_epi8(codes, splat(kCoding.escape_code()));
      const uint32_t escapes = _mm256_movemask_epi8(is_escape);
      const __m128i first = expand(escapes, escaped);
      const __m128i second = expand(escapes >> 16, escaped);
      join(_mm256_blendv_epi8(_mm256_add_epi8(codes, base), _mm256_setr_m128i(first, second),
                              is_escape),
           fixed, group, block);
    }
    return escaped - (tail + 1);
  }
};

}  // namespace

const BlockCoder* avx2_coder() {
  static constexpr BlockCoder kCoder{"avx2", sum,  encode_with<Avx2Block>, decode_with<Avx2Block>,
                                     stream, fence};
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("popcnt") ? &kCoder : nullptr;
}

#else

const BlockCoder* avx2_coder() { return nullptr; }

#endif

}  // namespace kvferry::kernels::codec
