#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/portable.h"

// Conversions between element types, with torch's roundings, for both back ends.

namespace kvferry::kernels {

enum class NumberType : uint8_t {
  kUint8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat8E4m3,
  kFloat8E5m2,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
};

enum class Scaling : uint8_t {
  kNone,
  /// `value * scale`, rounded to the source's type first if that is a floating-point one.
  kMultiply,
  /// `value / scale` in float32. What overflows becomes the largest finite value.
  kDivideAndSaturate,
  /// As the last, where each tile of a piece has the `tile_scale` of its own elements. The scales
  /// are written behind the piece, as float32. This is DeepSeek's FP8 latent.
  kDivideByTile,
};

inline constexpr int kTileElements = 128;

template <class To, class From>
KVFERRY_HOST_DEVICE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

/// A floating-point number narrower than float. One without infinities has a single NaN, all ones.
template <class Bits, int kMantissaBits, bool kHasInfinity = true>
struct SmallFloat {
  static constexpr int kSignBit = 8 * sizeof(Bits) - 1;
  static constexpr uint32_t kNan = (1U << kSignBit) - 1;
  static constexpr uint32_t kInfinity = kNan >> kMantissaBits << kMantissaBits;
  static constexpr uint32_t kLargest = (kHasInfinity ? kInfinity : kNan) - 1;
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  /// float's exponent bias less this type's.
  static constexpr uint32_t kRebias = 128 - (1U << (kSignBit - kMantissaBits - 1));
  /// The float whose last place is this type's smallest subnormal.
  static constexpr uint32_t kSubnormalAnchor = (kRebias + 1 + kDroppedBits) << 23;
  static constexpr uint32_t kFloatInfinity = 0x7f800000;

  Bits bits;

  /// Rounds to nearest, ties to even.
  KVFERRY_HOST_DEVICE static SmallFloat from(float value, bool saturate) {
    const auto word = bits_as<uint32_t>(value);
    const uint32_t magnitude = word & 0x7fffffff;
    uint32_t code = 0;
    if (kRebias > 0 && magnitude < (kRebias + 1) << 23) {
      const float anchored = bits_as<float>(magnitude) + bits_as<float>(kSubnormalAnchor);
      code = bits_as<uint32_t>(anchored) - kSubnormalAnchor;
    } else {
      const uint32_t half = (1U << (kDroppedBits - 1)) - 1 + (magnitude >> kDroppedBits & 1);
      code = (magnitude - (kRebias << 23) + half) >> kDroppedBits;
    }
    if (code > kLargest) code = kHasInfinity && !saturate ? kInfinity : kLargest;
    if (magnitude > kFloatInfinity) code = kNan;
    return {static_cast<Bits>(word >> 31 << kSignBit | code)};
  }

  KVFERRY_HOST_DEVICE float value() const {
    const uint32_t code = bits & kNan;
    uint32_t magnitude = (code << kDroppedBits) + (kRebias << 23);
    if (kRebias > 0 && code < 1U << kMantissaBits) {
      magnitude = bits_as<uint32_t>(bits_as<float>(kSubnormalAnchor + code) -
                                    bits_as<float>(kSubnormalAnchor));
    }
    if (code > kLargest) magnitude |= kFloatInfinity;
    return bits_as<float>(uint32_t{bits} >> kSignBit << 31 | magnitude);
  }
};

/// Calls `use` with a value of the element's type.
template <class Use>
KVFERRY_HOST_DEVICE auto with_type(NumberType element, Use use) {
  // clang-format off
  switch (element) {
    case NumberType::kUint8: return use(uint8_t{});
    case NumberType::kInt8: return use(int8_t{});
    case NumberType::kInt16: return use(int16_t{});
    case NumberType::kInt32: return use(int32_t{});
    case NumberType::kInt64: return use(int64_t{});
    case NumberType::kFloat8E4m3: return use(SmallFloat<uint8_t, 3, false>{});
    case NumberType::kFloat8E5m2: return use(SmallFloat<uint8_t, 2>{});
    case NumberType::kFloat16: return use(SmallFloat<uint16_t, 10>{});
    case NumberType::kBfloat16: return use(SmallFloat<uint16_t, 7>{});
    case NumberType::kFloat32: return use(float{});
    default: return use(double{});
  }
  // clang-format on
}

KVFERRY_HOST_DEVICE int bytes_of(NumberType element) {
  return with_type(element, [](auto type) { return static_cast<int>(sizeof(type)); });
}

/// The least power of two, from 2^-13 on, that brings the magnitude `largest` within e4m3's 448.
KVFERRY_HOST_DEVICE float tile_scale(float largest) {
  // 448 is 1.75 times 2^8, and a mantissa above 1.75 carries into the exponent.
  const uint32_t power = (bits_as<uint32_t>(largest * 0x1p-8F) + 0x1fffff) & 0x7f800000;
  return fmaxf(bits_as<float>(power), 0x1p-13F);
}

/// What happens to each element on its way. The default keeps every byte as it is.
struct Conversion {
  NumberType from = NumberType::kUint8;
  NumberType to = NumberType::kUint8;
  Scaling scaling = Scaling::kNone;
  double scale = 1;
  /// In place of `scale`, in memory that whoever converts can read.
  const float* stored_scales = nullptr;
  /// How many elements of a token, in the order of its layers and heads, share a stored scale.
  /// With 0, all do.
  int64_t elements_per_scale = 0;

  KVFERRY_HOST_DEVICE bool keeps_bits() const { return from == to && scaling == Scaling::kNone; }
  KVFERRY_HOST_DEVICE bool divides() const {
    return scaling == Scaling::kDivideAndSaturate || scaling == Scaling::kDivideByTile;
  }
  KVFERRY_HOST_DEVICE double scale_at(int64_t number) const {
    return stored_scales != nullptr ? stored_scales[number] : scale;
  }

  /// The scale of the tile that starts at `source`. It takes no notice of a NaN.
  KVFERRY_HOST_DEVICE float scale_of_tile(const std::byte* source) const {
    float largest = 0;
    with_type(from, [&](auto type) {
      const auto* elements = reinterpret_cast<const decltype(type)*>(source);
      for (int i = 0; i < kTileElements; ++i) {
        largest = fmaxf(largest, fabsf(static_cast<float>(scaled(elements[i], 1))));
      }
    });
    return tile_scale(largest);
  }

  /// Converts `kCount` adjacent elements, which are aligned to their size. A double carries each,
  /// and holds all but the largest int64 exactly.
  template <int kCount>
  KVFERRY_HOST_DEVICE void apply(const std::byte* source, std::byte* destination,
                                 double factor) const {
    double values[kCount];
    with_type(from, [&](auto type) {
      const auto* elements = reinterpret_cast<const decltype(type)*>(source);
      for (int i = 0; i < kCount; ++i) values[i] = scaled(elements[i], factor);
    });
    with_type(to, [&](auto type) {
      auto* elements = reinterpret_cast<decltype(type)*>(destination);
      for (int i = 0; i < kCount; ++i) elements[i] = narrowed<decltype(type)>(values[i]);
    });
  }

 private:
  template <class Type>
  KVFERRY_HOST_DEVICE double scaled(Type element, double factor) const {
    const auto single = static_cast<float>(factor);
    if constexpr (std::is_arithmetic_v<Type>) {
      if (scaling == Scaling::kNone) return static_cast<double>(element);
      if (divides()) return static_cast<float>(element) / single;
      if constexpr (std::is_same_v<Type, double>) {
        return element * factor;
      } else {
        return static_cast<float>(element) * single;
      }
    } else {
      if (scaling == Scaling::kNone) return element.value();
      if (divides()) return element.value() / single;
      return Type::from(element.value() * single, false).value();
    }
  }

  template <class Type>
  KVFERRY_HOST_DEVICE Type narrowed(double value) const {
    if constexpr (std::is_integral_v<Type>) {
      // Toward zero, and then modulo the width. What no int64 holds becomes zero.
      return static_cast<Type>(value >= -0x1p63 && value < 0x1p63 ? static_cast<int64_t>(value)
                                                                  : 0);
    } else if constexpr (std::is_floating_point_v<Type>) {
      return static_cast<Type>(value);
    } else {
      return Type::from(static_cast<float>(value), divides());
    }
  }
};

}  // namespace kvferry::kernels
