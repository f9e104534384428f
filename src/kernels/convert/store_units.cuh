#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "kernels/convert/numbers.h"
#include "kernels/copy/planes.h"
#include "kernels/index/routes.h"

// What a thread of the store moves at a time. A unit is made from the launch's parameter alone,
// `load`s what it can before its token's route is known, and is then `store`d. `kLanes` units that
// follow each other must be in one warp.

namespace kvferry::kernels::cuda {

/// One batch. What only ElementUnit reads comes last, so that the others touch few cache lines.
struct StorePart {
  uint64_t source;
  uint64_t destination;
  int64_t source_token_stride;
  int64_t source_head_stride;
  int64_t destination_head_stride;
  RowOffsets destination_rows;
  Divisor units_per_head;
  /// In one token.
  uint32_t units;
  Divisor units_per_scale;
  float scale;
  const float* stored_scales;

  Conversion conversion;
  Divisor heads;
  int64_t source_layer_stride;
  int64_t destination_layer_stride;
  RowOffsets source_rows;
};

/// One element of any type, in any layout.
class ElementUnit {
 public:
  static constexpr uint32_t kLanes = 1;

  __device__ void locate(const StorePart& /*part*/, uint32_t /*token*/, uint32_t number) {
    number_ = number;
  }
  __device__ void prefetch() const {}
  __device__ void load(const StorePart& /*part*/) {}

  __device__ void store(const StorePart& part, Route route) const {
    const Conversion& conversion = part.conversion;
    const uint32_t piece = number_ / part.units_per_head;
    const int64_t column = number_ % part.units_per_head;
    const uint32_t layer = piece / part.heads;
    const uint32_t head = piece % part.heads;
    const auto* source = reinterpret_cast<const std::byte*>(
        part.source + part.source_rows[route.source] + layer * part.source_layer_stride +
        head * part.source_head_stride);
    auto* destination = reinterpret_cast<std::byte*>(
        part.destination + part.destination_rows[route.destination] +
        layer * part.destination_layer_stride + head * part.destination_head_stride);
    const int64_t to_bytes = bytes_of(conversion.to);
    source += column * bytes_of(conversion.from);

    double scale = conversion.scale_at(number_ / part.units_per_scale);
    if (conversion.scaling == Scaling::kDivideByTile) {
      const int64_t in_tile = column % kTileElements;
      const float found = conversion.scale_of_tile(source - in_tile * bytes_of(conversion.from));
      std::byte* const scales = destination + part.units_per_head.value() * to_bytes;
      if (in_tile == 0)
        memcpy(scales + column / kTileElements * sizeof(found), &found, sizeof(found));
      scale = found;
    }
    conversion.apply<1>(source, destination + column * to_bytes, scale);
  }

 private:
  uint32_t number_ = 0;
};

inline constexpr int kVectorBytes = sizeof(uint4);
inline constexpr int kVectorHalves = kVectorBytes / 2;

/// Sixteen aligned bytes of a batch of one layer, whose source is a row for each token.
template <class Stored>
class VectorUnit {
 public:
  static constexpr uint32_t kLanes = 1;

  __device__ void locate(const StorePart& part, uint32_t token, uint32_t number) {
    const uint32_t head = number / part.units_per_head;
    const uint64_t column = number % part.units_per_head;
    source_ = part.source + token * part.source_token_stride + head * part.source_head_stride +
              column * kVectorBytes;
    destination_ = part.destination + head * part.destination_head_stride + column * sizeof(Stored);
  }

  /// Into L2, where whatever an earlier kernel still writes will replace it.
  __device__ void prefetch() const { asm volatile("prefetch.global.L2 [%0];" ::"l"(source_)); }

  __device__ void load(const StorePart& /*part*/) {
    word_ = __ldcg(reinterpret_cast<const uint4*>(source_));
  }

 protected:
  __device__ Stored* destination(const StorePart& part, Route route) const {
    return reinterpret_cast<Stored*>(destination_ + part.destination_rows[route.destination]);
  }

  uint4 word_;

 private:
  uint64_t source_;
  uint64_t destination_;
};

struct BitsUnit : VectorUnit<uint4> {
  __device__ void store(const StorePart& part, Route route) const {
    __stcg(destination(part, route), word_);
  }
};

template <class Half>
struct Halves {
  Half values[kVectorHalves];
};

/// Eight halves in FP8, after `change` has been applied to each as a float.
template <class Half, __nv_fp8_interpretation_t kFormat, class Change>
__device__ __forceinline__ uint2 to_fp8(uint4 word, Change change) {
  const auto halves = bits_as<Halves<Half>>(word);
  const auto pair = [&](int at) -> uint32_t {
    const float2 both{change(halves.values[at]), change(halves.values[at + 1])};
    return __nv_cvt_float2_to_fp8x2(both, __NV_SATFINITE, kFormat);
  };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

/// Out of line, because few scales need it.
template <class Half, __nv_fp8_interpretation_t kFormat>
__device__ __noinline__ uint2 divide_slowly(uint4 word, float scale) {
  return to_fp8<Half, kFormat>(word, [scale](float value) { return value / scale; });
}

/// `fp8(x / scale)` for eight halves. They share a reciprocal, and one correction of each product
/// makes it the rounded quotient (Markstein), as long as the scale is far from float's limits.
template <class Half, __nv_fp8_interpretation_t kFormat>
__device__ __forceinline__ uint2 divide_to_fp8(uint4 word, float scale) {
  if (!(scale > 0x1p-60F && scale < 0x1p60F)) return divide_slowly<Half, kFormat>(word, scale);
  // This is __frcp_rn, less its care for those limits.
  float guess = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(scale));
  const float reciprocal = __fmaf_rn(guess, __fmaf_rn(-scale, guess, 1), guess);
  return to_fp8<Half, kFormat>(word, [=](float value) {
    const float product = __fmul_rn(value, reciprocal);
    // In this order a zero keeps its sign. An infinite product would become a NaN.
    const float corrected = __fmaf_rn(-reciprocal, __fmaf_rn(scale, product, -value), product);
    return fabsf(product) < 0x1p20F ? corrected : product;
  });
}

/// Halves times a scale that is not stored, in their own type.
template <class Half>
struct MultipliedUnit : VectorUnit<uint4> {
  __device__ void store(const StorePart& part, Route route) const {
    auto halves = bits_as<Halves<Half>>(word_);
#pragma unroll
    for (Half& half : halves.values) half = Half(static_cast<float>(half) * part.scale);
    __stcg(destination(part, route), bits_as<uint4>(halves));
  }
};

/// Halves over a scale, in FP8.
template <class Half, __nv_fp8_interpretation_t kFormat>
class DividedUnit : public VectorUnit<uint2> {
 public:
  __device__ void locate(const StorePart& part, uint32_t token, uint32_t number) {
    VectorUnit::locate(part, token, number);
    scale_number_ = number / part.units_per_scale;
  }

  __device__ void load(const StorePart& part) {
    VectorUnit::load(part);
    const float* const scales = part.stored_scales;
    if (scales != nullptr) stored_scale_ = __ldca(scales + scale_number_);
  }

  __device__ void store(const StorePart& part, Route route) const {
    const float scale = part.stored_scales != nullptr ? stored_scale_ : part.scale;
    __stcg(destination(part, route), divide_to_fp8<Half, kFormat>(word_, scale));
  }

 private:
  uint32_t scale_number_;
  float stored_scale_ = 0;
};

/// Halves over the scale of their tile, in e4m3. The tile's units are those of half a warp.
template <class Half>
class TileUnit : public VectorUnit<uint2> {
 public:
  static constexpr uint32_t kLanes = kTileElements / kVectorHalves;

  __device__ void locate(const StorePart& part, uint32_t token, uint32_t number) {
    VectorUnit::locate(part, token, number);
    column_ = number % part.units_per_head;
  }

  __device__ void store(const StorePart& part, Route route) const {
    const auto halves = bits_as<Halves<Half>>(word_);
    float largest = 0;
#pragma unroll
    for (const float value : halves.values) largest = fmaxf(largest, fabsf(value));
    const uint32_t lanes = 0xffffU << (threadIdx.x & kLanes);
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(lanes, largest, distance));
    }
    const float scale = tile_scale(largest);

    uint2* const own = destination(part, route);
    __stcg(own, divide_to_fp8<Half, __NV_E4M3>(word_, scale));
    auto* const scales = reinterpret_cast<float*>(own - column_ + part.units_per_head.value());
    if (column_ % kLanes == 0) __stcg(scales + column_ / kLanes, scale);
  }

 private:
  uint32_t column_;
};

}  // namespace kvferry::kernels::cuda
