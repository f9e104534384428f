#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace kvferry::core {

/// The dtypes among which a cache can be converted.
enum class Number : uint8_t { kBfloat16, kFloat16, kFloat8E4m3, kFloat8E5m2 };

inline constexpr std::array<std::string_view, 4> kNumberNames{"bfloat16", "float16",
                                                              "float8_e4m3fn", "float8_e5m2"};

constexpr std::optional<Number> number_named(std::string_view dtype) {
  for (size_t index = 0; index < kNumberNames.size(); ++index) {
    if (kNumberNames[index] == dtype) return static_cast<Number>(index);
  }
  return std::nullopt;
}

constexpr int32_t bytes_of(Number number) { return number < Number::kFloat8E4m3 ? 2 : 1; }

/// Each value becomes `value * source_scale / scale`, clamped to what the new dtype holds.
struct Conversion {
  Number from{};
  Number to{};
  float source_scale = 1;
  float scale = 1;

  /// The side that makes the wire narrower converts.
  bool is_the_senders() const { return bytes_of(to) < bytes_of(from); }
  Number on_wire() const { return is_the_senders() ? to : from; }
};

}  // namespace kvferry::core
