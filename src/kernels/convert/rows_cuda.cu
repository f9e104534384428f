// A lane converts units of 8 elements, or of one where the rows are not aligned for that, and a
// warp a tile of 128 units of one plane.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "kernels/convert/rows.h"
#include "kernels/launch.cuh"

namespace kvferry::kernels::cuda {
namespace {

using core::Number;

constexpr uint32_t kLanes = 32;
constexpr uint32_t kSteps = 4;
constexpr uint32_t kTileUnits = kLanes * kSteps;
constexpr int kWideUnit = 8;
constexpr int kThreads = 128;
/// On a budget, each block stands for a multiprocessor.
constexpr int kBudgetedThreads = 1024;

struct Side {
  SlotBlocks slots;
  RowOffsets rows;
  int64_t head_stride;
  Number number;

  __device__ int64_t offset_of(uint32_t token, uint32_t head) const {
    return rows[slots[token]] + head * head_stride;
  }
};

/// Planes of one shape.
struct Launch {
  static constexpr int kMaxPlanes = 160;

  Side source;
  Side destination;
  Divisor tiles_per_plane;
  Divisor units_per_row;
  Divisor units_per_head;
  uint32_t units_per_plane;
  uint32_t tiles;
  struct {
    const std::byte* source;
    std::byte* destination;
    float source_scale;
    float scale;
  } planes[kMaxPlanes];
};
static_assert(sizeof(Launch) <= 4096, "the most that every toolkit allows a kernel");

template <class Bits, int kWidth>
struct alignas(sizeof(Bits) * kWidth) Unit {
  Bits elements[kWidth];
};

template <int kWidth>
__device__ __forceinline__ void decode(const Unit<uint16_t, kWidth>& unit, Number number,
                                       float* values) {
  if (number == Number::kBfloat16) {
    for (int i = 0; i < kWidth; ++i) values[i] = __uint_as_float(uint32_t{unit.elements[i]} << 16);
  } else {
    for (int i = 0; i < kWidth; ++i) values[i] = __half2float(__ushort_as_half(unit.elements[i]));
  }
}

template <int kWidth>
__device__ __forceinline__ void decode(const Unit<uint8_t, kWidth>& unit, Number number,
                                       float* values) {
  if (number == Number::kFloat8E4m3) {
    for (int i = 0; i < kWidth; ++i)
      values[i] = __half2float(__nv_cvt_fp8_to_halfraw(unit.elements[i], __NV_E4M3));
  } else {
    for (int i = 0; i < kWidth; ++i)
      values[i] = __half2float(__ushort_as_half(unit.elements[i] << 8));
  }
}

__device__ __forceinline__ float clamped(float value, float largest) {
  return fabsf(value) > largest ? copysignf(largest, value) : value;
}

template <int kWidth>
__device__ __forceinline__ void encode(const float* values, Number number,
                                       Unit<uint16_t, kWidth>& unit) {
  if (number == Number::kBfloat16) {
    for (int i = 0; i < kWidth; ++i)
      unit.elements[i] = __bfloat16_as_ushort(__float2bfloat16_rn(clamped(values[i], 0x1.fep127F)));
  } else {
    for (int i = 0; i < kWidth; ++i)
      unit.elements[i] = __half_as_ushort(__float2half_rn(clamped(values[i], 65504)));
  }
}

template <__nv_fp8_interpretation_t kKind, int kWidth>
__device__ __forceinline__ void encode_fp8(const float* values, Unit<uint8_t, kWidth>& unit) {
  if constexpr (kWidth == 1) {
    unit.elements[0] = __nv_cvt_float_to_fp8(values[0], __NV_SATFINITE, kKind);
  } else {
    __nv_fp8x2_storage_t pairs[kWidth / 2];
    for (int i = 0; i < kWidth / 2; ++i)
      pairs[i] =
          __nv_cvt_float2_to_fp8x2({values[2 * i], values[2 * i + 1]}, __NV_SATFINITE, kKind);
    memcpy(&unit, pairs, sizeof unit);
  }
}

template <int kWidth>
__device__ __forceinline__ void encode(const float* values, Number number,
                                       Unit<uint8_t, kWidth>& unit) {
  number == Number::kFloat8E4m3 ? encode_fp8<__NV_E4M3>(values, unit)
                                : encode_fp8<__NV_E5M2>(values, unit);
}

template <class Whole>
using WordOf = std::conditional_t<
    sizeof(Whole) == 16, uint4,
    std::conditional_t<sizeof(Whole) == 8, uint2,
                       std::conditional_t<sizeof(Whole) == 2, uint16_t, uint8_t>>>;

template <class From, class To, int kWidth>
__global__ void __launch_bounds__(kBudgetedThreads)
    convert_tiles(const __grid_constant__ Launch launch) {
  using Read = Unit<From, kWidth>;
  using Written = Unit<To, kWidth>;
  const uint32_t warps = blockDim.x / kLanes;
  const uint32_t warp = __shfl_sync(0xffffffff, threadIdx.x / kLanes, 0);
  await_earlier_kernels();
  for (uint32_t tile = blockIdx.x * warps + warp; tile < launch.tiles; tile += gridDim.x * warps) {
    const auto& plane = launch.planes[tile / launch.tiles_per_plane];
    const uint32_t first = tile % launch.tiles_per_plane * kTileUnits + threadIdx.x % kLanes;

    // Every load is under way before the first is used.
    WordOf<Read> words[kSteps];
    std::byte* destinations[kSteps];
#pragma unroll
    for (uint32_t step = 0; step < kSteps; ++step) {
      const uint32_t unit = min(first + step * kLanes, launch.units_per_plane - 1);
      const uint32_t token = unit / launch.units_per_row;
      const uint32_t in_row = unit - token * launch.units_per_row.value();
      const uint32_t head = in_row / launch.units_per_head;
      const uint32_t column = in_row - head * launch.units_per_head.value();
      words[step] = __ldcg(reinterpret_cast<const WordOf<Read>*>(
                               plane.source + launch.source.offset_of(token, head)) +
                           column);
      destinations[step] =
          plane.destination + launch.destination.offset_of(token, head) + column * sizeof(Written);
    }
#pragma unroll
    for (uint32_t step = 0; step < kSteps; ++step) {
      Read read;
      memcpy(&read, &words[step], sizeof read);
      float values[kWidth];
      decode(read, launch.source.number, values);
      for (float& value : values) value = __fmul_rn(value, plane.source_scale);
      if (plane.scale != 1) {
        for (float& value : values) value = __fdiv_rn(value, plane.scale);
      }
      Written written;
      encode(values, launch.destination.number, written);
      WordOf<Written> word;
      memcpy(&word, &written, sizeof word);
      if (first + step * kLanes < launch.units_per_plane)
        __stcg(reinterpret_cast<WordOf<Written>*>(destinations[step]), word);
    }
  }
}

using Kernel = void (*)(Launch);

template <int kWidth>
Kernel kernel_for(int from_bytes, int to_bytes) {
  if (from_bytes == 1)
    return to_bytes == 1 ? convert_tiles<uint8_t, uint8_t, kWidth>
                         : convert_tiles<uint8_t, uint16_t, kWidth>;
  return to_bytes == 1 ? convert_tiles<uint16_t, uint8_t, kWidth>
                       : convert_tiles<uint16_t, uint16_t, kWidth>;
}

bool is_aligned(const Plane& plane, int64_t bytes) {
  return (reinterpret_cast<int64_t>(plane.base) | plane.page_stride | plane.token_stride |
          plane.head_stride) %
             bytes ==
         0;
}

bool has_units_of(const ConvertedPair& pair, int64_t width) {
  return pair.head_elements() % width == 0 &&
         is_aligned(pair.planes.source, width * core::bytes_of(pair.conversion.from)) &&
         is_aligned(pair.planes.destination, width * core::bytes_of(pair.conversion.to));
}

auto shape_of(const ConvertedPair& pair) {
  const auto& [source, destination, source_page_size, destination_page_size, head_bytes, heads] =
      pair.planes;
  return std::tuple(source.page_stride, source.token_stride, source.head_stride, source_page_size,
                    destination.page_stride, destination.token_stride, destination.head_stride,
                    destination_page_size, head_bytes, heads, pair.conversion.from,
                    pair.conversion.to, has_units_of(pair, kWideUnit));
}

Side side_of(const Plane& plane, int64_t page_size, const SlotBlocks& slots, Number number) {
  const Planes planes{
      .page_size = page_size, .page_stride = plane.page_stride, .token_stride = plane.token_stride};
  return {slots, RowOffsets(planes), plane.head_stride, number};
}

void launch_alike(std::span<const ConvertedPair* const> pairs, const ConvertedRows& rows,
                  const gpu::Executor& executor) {
  const auto& [planes, conversion] = *pairs.front();
  const bool wide = has_units_of(*pairs.front(), kWideUnit);
  const int64_t units_per_head = pairs.front()->head_elements() / (wide ? kWideUnit : 1);
  const int64_t units_per_plane = rows.tokens * planes.heads * units_per_head;
  const int64_t tiles_per_plane = divide_up(units_per_plane, kTileUnits);
  Launch launch{side_of(planes.source, planes.source_page_size, rows.source_slots, conversion.from),
                side_of(planes.destination, planes.destination_page_size, rows.destination_slots,
                        conversion.to),
                Divisor(tiles_per_plane),
                Divisor(planes.heads * units_per_head),
                Divisor(units_per_head),
                static_cast<uint32_t>(units_per_plane),
                static_cast<uint32_t>(tiles_per_plane * pairs.size()),
                {}};
  for (auto* entry = launch.planes; const ConvertedPair* const pair : pairs) {
    if (!has_units_of(*pair, 1))
      throw std::invalid_argument("elements that are not aligned cannot be converted");
    *entry++ = {static_cast<const std::byte*>(pair->planes.source.base),
                static_cast<std::byte*>(pair->planes.destination.base),
                pair->conversion.source_scale, pair->conversion.scale};
  }
  const int threads = executor.max_sms > 0 ? kBudgetedThreads : kThreads;
  int64_t blocks = divide_up(launch.tiles, threads / kLanes);
  if (executor.max_sms > 0) blocks = std::min<int64_t>(blocks, executor.max_sms);
  const auto choose = wide ? kernel_for<kWideUnit> : kernel_for<1>;
  launch_kernel(choose(core::bytes_of(conversion.from), core::bytes_of(conversion.to)),
                dim3(blocks), threads, launch, executor);
}

}  // namespace

void load_conversions() {
  for (const int from_bytes : {1, 2}) {
    for (const int to_bytes : {1, 2}) {
      load_kernel(kernel_for<kWideUnit>(from_bytes, to_bytes));
      load_kernel(kernel_for<1>(from_bytes, to_bytes));
    }
  }
}

void run(const ConvertedRows& rows, const gpu::Executor& executor) {
  std::vector<const ConvertedPair*> left;
  for (const ConvertedPair& pair : rows.pairs) left.push_back(&pair);
  for (auto first = left.begin(); first != left.end();) {
    const auto shape = shape_of(**first);
    const auto others = std::partition(
        first, left.end(), [&](const ConvertedPair* pair) { return shape_of(*pair) == shape; });
    const auto end = first + std::min<ptrdiff_t>(others - first, Launch::kMaxPlanes);
    launch_alike({&*first, static_cast<size_t>(end - first)}, rows, executor);
    first = end;
  }
}

}  // namespace kvferry::kernels::cuda
