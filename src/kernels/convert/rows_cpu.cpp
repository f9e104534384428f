#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/convert/numbers.h"
#include "kernels/convert/rows.h"

namespace kvferry::kernels::cpu {
namespace {

using core::Number;

template <class Use>
void with_number(Number number, Use use) {
  switch (number) {
    case Number::kBfloat16: return use(SmallFloat<uint16_t, 7>{});
    case Number::kFloat16: return use(SmallFloat<uint16_t, 10>{});
    case Number::kFloat8E4m3: return use(SmallFloat<uint8_t, 3, false>{});
    case Number::kFloat8E5m2: return use(SmallFloat<uint8_t, 2>{});
  }
}

/// In short stretches, through float32, so that each of the three loops vectorises.
void convert_run(const core::Conversion& how, const std::byte* from, std::byte* to, int64_t count) {
  constexpr int64_t kStretch = 512;
  std::array<float, kStretch> values;  // NOLINT(*-member-init)
  for (int64_t first = 0; first < count; first += kStretch) {
    const int64_t size = std::min(kStretch, count - first);
    with_number(how.from, [&]<class Type>(Type /*type*/) {
      const std::byte* const source = from + first * sizeof(Type);
      for (int64_t i = 0; i < size; ++i) {
        decltype(Type::bits) bits = 0;
        std::memcpy(&bits, source + i * sizeof bits, sizeof bits);
        values[i] = Type{bits}.value();
      }
    });
    if (const auto [source_scale, scale] = std::pair(how.source_scale, how.scale);
        source_scale != 1 || scale != 1) {
      for (int64_t i = 0; i < size; ++i) values[i] = values[i] * source_scale / scale;
    }
    with_number(how.to, [&]<class Type>(Type /*type*/) {
      std::byte* const destination = to + first * sizeof(Type);
      const int64_t end = size;  // which the stores might otherwise change
      for (int64_t i = 0; i < end; ++i) {
        const auto bits = Type::from(values[i], /*saturate=*/true).bits;
        std::memcpy(destination + i * sizeof bits, &bits, sizeof bits);
      }
    });
  }
}

void convert_pair(const ConvertedPair& pair, const ConvertedRows& rows) {
  const PlanePair& planes = pair.planes;
  const auto row = [](const Plane& plane, int64_t page_size, const SlotBlocks& slots,
                      int64_t token) {
    const int64_t slot = slots[static_cast<uint32_t>(token)];
    return static_cast<std::byte*>(plane.base) + slot / page_size * plane.page_stride +
           slot % page_size * plane.token_stride;
  };
  const int64_t elements = pair.head_elements();
  const bool adjacent =
      planes.source.head_stride == planes.head_bytes &&
      planes.destination.head_stride == elements * core::bytes_of(pair.conversion.to);
  const int runs = adjacent ? 1 : planes.heads;
  for (int64_t token = 0; token < rows.tokens; ++token) {
    const std::byte* const from =
        row(planes.source, planes.source_page_size, rows.source_slots, token);
    std::byte* const to =
        row(planes.destination, planes.destination_page_size, rows.destination_slots, token);
    for (int run = 0; run < runs; ++run) {
      convert_run(pair.conversion, from + run * planes.source.head_stride,
                  to + run * planes.destination.head_stride, elements * (planes.heads / runs));
    }
  }
}

#if defined(__x86_64__)
[[gnu::target("avx2"), gnu::flatten]] void convert_with_avx2(const ConvertedPair& pair,
                                                             const ConvertedRows& rows) {
  convert_pair(pair, rows);
}

[[gnu::target("avx512f,avx512bw,avx512vl"), gnu::flatten]] void convert_with_avx512(
    const ConvertedPair& pair, const ConvertedRows& rows) {
  convert_pair(pair, rows);
}
#endif

}  // namespace

void run(const ConvertedRows& rows) {
  auto* convert = convert_pair;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) convert = convert_with_avx2;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    convert = convert_with_avx512;
#endif
  for (const ConvertedPair& pair : rows.pairs) convert(pair, rows);
}

}  // namespace kvferry::kernels::cpu
