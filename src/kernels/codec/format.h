#pragma once

#include <bit>
#include <cstdint>

#include "kernels/codec/pack.h"
#include "kernels/portable.h"

// The numbers of docs/coding.md. A change to any of them, but for `Coding::outliers`, is a change
// of the wire version.

namespace kvferry::kernels::codec {

static_assert(std::endian::native == std::endian::little);

/// A piece's rows, laid end to end, are cut into blocks. Each block becomes one record.
inline constexpr uint32_t kBlockBytes = 2048;
/// A record is a whole number of units.
inline constexpr uint32_t kUnitBytes = 16;
/// The codes of a group lie in one 32-bit word for each of their bits.
inline constexpr uint32_t kGroupElements = 32;
inline constexpr uint32_t kDirectoryEntryBytes = sizeof(uint32_t);
inline constexpr uint32_t kChecksumBytes = sizeof(uint64_t);

KVFERRY_HOST_DEVICE constexpr uint32_t padded(uint32_t bytes) {
  return (bytes + kUnitBytes - 1) / kUnitBytes * kUnitBytes;
}

/// An element's key is the eight bits after its sign; in a one-byte element, the sign follows them.
/// A key in the block's window is coded as its distance from the window's base. Any other escapes.
///
/// A coded record is the elements' other bytes and their codes, which make its fixed part, and then
/// its tail: the base, the escaped keys, and zeros.
struct Coding {
  /// 0 for elements that are not coded.
  uint32_t element_bytes = 0;
  uint32_t code_bits = 0;
  /// How many of a block's keys the encoder lets lie above the window.
  uint32_t outliers = 0;

  KVFERRY_HOST_DEVICE constexpr bool covers(uint32_t block_bytes) const {
    return element_bytes != 0 && block_bytes == kBlockBytes;
  }
  KVFERRY_HOST_DEVICE constexpr uint32_t elements() const {
    return element_bytes == 2 ? kBlockBytes / 2 : kBlockBytes;
  }
  KVFERRY_HOST_DEVICE constexpr uint32_t rest_bytes() const { return kBlockBytes - elements(); }
  KVFERRY_HOST_DEVICE constexpr uint32_t fixed_bytes() const {
    return rest_bytes() + elements() / 8 * code_bits;
  }
  /// Also the number of keys in the window.
  KVFERRY_HOST_DEVICE constexpr uint32_t escape_code() const { return (1U << code_bits) - 1; }
  /// `top` is the highest key but for the outliers.
  KVFERRY_HOST_DEVICE constexpr uint32_t base_for(uint32_t top) const {
    return top < escape_code() ? 0 : top + 1 - escape_code();
  }
  /// A block goes raw unless this is less than kBlockBytes.
  KVFERRY_HOST_DEVICE constexpr uint32_t record_bytes(uint32_t escapes) const {
    return fixed_bytes() + padded(1 + escapes);
  }
};

KVFERRY_HOST_DEVICE constexpr Coding coding_of(Element element) {
  switch (element) {
    case Element::kBfloat16: return {2, 3, 24};
    case Element::kFloat16: return {2, 6, 4};
    case Element::kFloat8E4: return {1, 7, 8};
    case Element::kFloat8E5: return {1, 6, 8};
    case Element::kOpaque: break;
  }
  return {};
}

/// Calls `call` with the coder of an element that is not opaque.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <template <Element> class Coder, class Call>
KVFERRY_HOST_DEVICE auto with_coder(Element element, const Call& call) {
  if (element == Element::kBfloat16) return call(Coder<Element::kBfloat16>{});
  if (element == Element::kFloat16) return call(Coder<Element::kFloat16>{});
  if (element == Element::kFloat8E4) return call(Coder<Element::kFloat8E4>{});
  return call(Coder<Element::kFloat8E5>{});
}

enum class RecordForm { kRaw, kCoded, kMalformed };

/// What the directory's claim amounts to, that a block's record lies from `begin` to `end` of
/// `records_bytes`. Unless it is malformed, those bytes exist and are whole units.
KVFERRY_HOST_DEVICE constexpr RecordForm record_form(const Coding& coding, uint32_t block_bytes,
                                                     uint32_t begin, uint32_t end,
                                                     uint32_t records_bytes) {
  if (begin > end || end > records_bytes || (begin | end) % kUnitBytes != 0) {
    return RecordForm::kMalformed;
  }
  const uint32_t bytes = end - begin;
  if (bytes == padded(block_bytes)) return RecordForm::kRaw;
  const bool fits = bytes > coding.fixed_bytes() && bytes < kBlockBytes;
  return coding.covers(block_bytes) && fits ? RecordForm::kCoded : RecordForm::kMalformed;
}

/// What both sides know of a chunk before it is packed.
struct Extent {
  uint32_t blocks = 0;
  /// The plain form: every record raw, and no directory.
  uint32_t plain_bytes = 0;

  KVFERRY_HOST_DEVICE constexpr uint32_t directory_bytes() const {
    return blocks * kDirectoryEntryBytes;
  }
  /// The coded form is used only if it is the shorter, so that the length tells the two apart.
  KVFERRY_HOST_DEVICE constexpr bool shrinks_to(uint32_t records_bytes) const {
    return records_bytes + directory_bytes() < plain_bytes;
  }
};

}  // namespace kvferry::kernels::codec
