#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <stdexcept>

#include "kernels/backends.h"
#include "kernels/convert/store.h"
#include "kernels/index/flag.h"
#include "kernels/launch.cuh"

// A block stores one token. If the last of two is to win, it first looks for its slot among the
// later tokens of its launch. Launches follow each other, so that search can be kept short.

namespace kvferry::kernels::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kBatchesPerLaunch = 2;
constexpr int64_t kSearchedTokens = 4096;
constexpr int kVectorBytes = sizeof(uint4);

/// What a thread takes at a time.
enum class Unit : uint8_t { kElement, kVectorAsItIs, kVectorScaled, kVectorToFp8 };

struct StorePlanes {
  uint64_t origin;
  int64_t layer_stride;
  int64_t head_stride;
  RowOffsets rows;
  uint32_t unit_bytes;

  __device__ std::byte* at(int32_t slot, uint32_t layer, uint32_t head, uint32_t unit) const {
    return reinterpret_cast<std::byte*>(origin + rows[slot] + layer * layer_stride +
                                        head * head_stride + uint64_t{unit} * unit_bytes);
  }
};

struct StoreBatch {
  StorePlanes source;
  StorePlanes destination;
  Conversion conversion;
  Unit unit;
  Divisor units_per_head;
  Divisor heads;
  uint32_t units_per_token;
};

struct StoreLaunch {
  ListedRoutes routes;
  uint32_t* out_of_range;
  int32_t first_token = 0;
  bool last_wins;
  StoreBatch batches[kBatchesPerLaunch] = {};
};

/// Eight float16 or bfloat16, with the GPU's own conversions.
template <class Half>
__device__ __forceinline__ void convert_vector(const StoreBatch& batch, uint4 word, float scale,
                                               std::byte* destination) {
  struct Vector {
    Half halves[8];
  };
  auto vector = bits_as<Vector>(word);
  if (batch.unit == Unit::kVectorScaled) {
#pragma unroll
    for (Half& half : vector.halves) half = Half(static_cast<float>(half) * scale);
    *reinterpret_cast<uint4*>(destination) = bits_as<uint4>(vector);
    return;
  }
  const auto format = batch.conversion.to == NumberType::kFloat8E4m3 ? __NV_E4M3 : __NV_E5M2;
  uint64_t packed = 0;
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const float2 quotients{static_cast<float>(vector.halves[2 * pair]) / scale,
                           static_cast<float>(vector.halves[2 * pair + 1]) / scale};
    packed |= uint64_t{__nv_cvt_float2_to_fp8x2(quotients, __NV_SATFINITE, format)} << 16 * pair;
  }
  *reinterpret_cast<uint64_t*>(destination) = packed;
}

__device__ __forceinline__ void store_unit(const StoreBatch& batch, const std::byte* source,
                                           std::byte* destination, double scale) {
  if (batch.unit == Unit::kElement) {
    batch.conversion.apply<1>(source, destination, scale);
    return;
  }
  const uint4 word = *reinterpret_cast<const uint4*>(source);
  if (batch.unit == Unit::kVectorAsItIs) {
    *reinterpret_cast<uint4*>(destination) = word;
  } else if (batch.conversion.from == NumberType::kFloat16) {
    convert_vector<__half>(batch, word, static_cast<float>(scale), destination);
  } else {
    convert_vector<__nv_bfloat16>(batch, word, static_cast<float>(scale), destination);
  }
}

__device__ __forceinline__ bool is_overwritten(const StoreLaunch& launch, uint32_t token,
                                               int32_t slot) {
  const uint32_t end = launch.first_token + gridDim.x;
  bool found = false;
#pragma unroll 4
  for (uint32_t later = token + 1 + threadIdx.x; later < end; later += kThreads) {
    found |= launch.routes.destination[later] == slot;
  }
  return __syncthreads_or(found) != 0;
}

__global__ void __launch_bounds__(kThreads)
    store_tokens(const __grid_constant__ StoreLaunch launch) {
  await_earlier_kernels();
  const int32_t token = launch.first_token + static_cast<int32_t>(blockIdx.x);
  const Route route = launch.routes(token);
  if (route.out_of_range()) *launch.out_of_range = 1;
  if (!route.moves()) return;
  if (launch.last_wins && is_overwritten(launch, token, route.destination)) return;

#pragma unroll 1
  for (const StoreBatch& batch : launch.batches) {
    const double scale = batch.conversion.current_scale();
    for (uint32_t number = threadIdx.x; number < batch.units_per_token; number += kThreads) {
      const uint32_t piece = number / batch.units_per_head;
      const uint32_t unit = number % batch.units_per_head;
      const uint32_t layer = piece / batch.heads;
      const uint32_t head = piece % batch.heads;
      store_unit(batch, batch.source.at(route.source, layer, head, unit),
                 batch.destination.at(route.destination, layer, head, unit), scale);
    }
  }
}

bool is_aligned(const Planes& planes, int64_t bytes) {
  return (planes.origin | planes.layer_stride | planes.page_stride | planes.token_stride |
          planes.head_stride) %
             bytes ==
         0;
}

Unit unit_for(const PlaneBatch& batch, const Conversion& conversion) {
  const auto fits = [&](int64_t destination_bytes) {
    return batch.head_bytes % kVectorBytes == 0 && is_aligned(batch.source, kVectorBytes) &&
           is_aligned(batch.destination, destination_bytes);
  };
  if (conversion.keeps_bits()) return fits(kVectorBytes) ? Unit::kVectorAsItIs : Unit::kElement;
  if (conversion.from != NumberType::kFloat16 && conversion.from != NumberType::kBfloat16) {
    return Unit::kElement;
  }
  if (conversion.scaling == Scaling::kMultiply && conversion.to == conversion.from &&
      fits(kVectorBytes)) {
    return Unit::kVectorScaled;
  }
  const bool to_fp8 =
      conversion.to == NumberType::kFloat8E4m3 || conversion.to == NumberType::kFloat8E5m2;
  return conversion.scaling == Scaling::kDivideAndSaturate && to_fp8 && fits(kVectorBytes / 2)
             ? Unit::kVectorToFp8
             : Unit::kElement;
}

StoreBatch prepare(const PlaneBatch& batch, Conversion conversion) {
  if (batch.layers * batch.row_bytes() == 0) return {};
  // As bytes, so that NaNs keep their payloads.
  if (conversion.keeps_bits()) conversion = {};
  const Unit unit = unit_for(batch, conversion);
  const int elements = unit == Unit::kElement ? 1 : kVectorBytes / bytes_of(conversion.from);
  const auto side = [elements](const Planes& planes, NumberType element) {
    return StorePlanes{planes.origin, planes.layer_stride, planes.head_stride, RowOffsets(planes),
                       static_cast<uint32_t>(elements * bytes_of(element))};
  };
  const int64_t units_per_head = batch.head_bytes / (elements * bytes_of(conversion.from));
  const int64_t units_per_token = batch.layers * batch.heads * units_per_head;
  if (units_per_token > kMaxSlots) {
    throw std::invalid_argument("one token of the store is more than a launch can hold");
  }
  return {.source = side(batch.source, conversion.from),
          .destination = side(batch.destination, conversion.to),
          .conversion = conversion,
          .unit = unit,
          .units_per_head = Divisor(units_per_head),
          .heads = Divisor(batch.heads),
          .units_per_token = static_cast<uint32_t>(units_per_token)};
}

}  // namespace

void run(const Store& store, const gpu::Executor& executor) {
  const int64_t tokens_per_launch = store.last_wins ? kSearchedTokens : store.tokens;
  for (size_t first = 0; first < store.batches.size(); first += kBatchesPerLaunch) {
    StoreLaunch launch{.routes = store.routes,
                       .out_of_range = out_of_range_flag(executor.device),
                       .last_wins = store.last_wins};
    for (size_t i = first; i < std::min(first + kBatchesPerLaunch, store.batches.size()); ++i) {
      launch.batches[i - first] = prepare(store.batches[i].batch, store.batches[i].conversion);
    }
    for (int64_t token = 0; token < store.tokens; token += tokens_per_launch) {
      launch.first_token = static_cast<int32_t>(token);
      launch_kernel(store_tokens, dim3(std::min(tokens_per_launch, store.tokens - token)), kThreads,
                    launch, executor);
    }
  }
}

}  // namespace kvferry::kernels::cuda
